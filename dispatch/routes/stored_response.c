#include "dispatch/routes/stored_response.h"

#include "dispatch/request/stored.h"
#include "dispatch/routes/pool_choice.h"
#include "dispatch/routes/response_search.h"

#include <stdlib.h>

struct relay {
    struct daemon *daemon;
    struct http_exchange *exchange;
    struct buf id;
    struct response_search search;
    struct engine *engine;
    struct http_call *http;
    struct buf headers;
    bool streaming;
};

/* Splits /v1/responses/ID/ACTION. The id is still encoded, and the action is absent if there is none. */
static bool split_path(const struct http_message *request, struct str *id, struct str *action)
{
    *action = http_path(request);
    return str_skip(action, route_path(ROUTE_RESPONSES)) && str_skip(action, "/") && str_next(action, '/', id) &&
           id->len;
}

const char *stored_response_method(const struct http_message *request)
{
    struct str id, action;
    if (!split_path(request, &id, &action))
        return NULL;
    if (!action.ptr)
        return strcmp(request->method, "DELETE") == 0 ? "DELETE" : "GET";
    return str_is(action, "cancel") ? "POST" : str_is(action, "input_items") ? "GET" : NULL;
}

static void relay_free(void *arg)
{
    struct relay *relay = arg;
    response_search_cancel(&relay->search);
    http_call_cancel(&relay->http);
    if (relay->engine)
        engine_unref(relay->engine);
    buf_free(&relay->id);
    buf_free(&relay->headers);
    free(relay);
}

static void on_head(void *arg, const struct http_message *reply)
{
    struct relay *relay = arg;
    http_copy_headers(reply, call_stamps_header, &relay->headers);
    http_add_header(&relay->headers, STR("X-Tailgate-Replica"), str_from(relay->engine->url));
    relay->streaming = str_starts_nocase(http_header(reply, "content-type"), "text/event-stream");
    if (relay->streaming)
        http_stream_begin(relay->exchange, reply->status, buf_str(&relay->headers));
}

static void on_data(void *arg, struct buf *body)
{
    struct relay *relay = arg;
    if (!relay->streaming)
        return;
    if (!http_stream_write(relay->exchange, buf_str(body)))
        http_call_set_paused(relay->http, true);
    buf_drop_front(body, body->len);
}

static void on_drained(void *arg)
{
    http_call_set_paused(((struct relay *)arg)->http, false);
}

static void on_done(void *arg, const struct http_result *result)
{
    struct relay *relay = arg;
    relay->http = NULL;
    if (result->outcome != HTTP_REPLIED && relay->streaming)
        http_break(relay->exchange);
    else if (result->outcome != HTTP_REPLIED)
        http_reply_error(relay->exchange, 503, "response_unreachable", "%s was asked for the response, and failed: %s",
                         relay->engine->url, result->problem);
    else if (relay->streaming)
        http_stream_end(relay->exchange, buf_str(&result->reply->body));
    else
        http_reply(relay->exchange, result->reply->status, buf_str(&relay->headers), buf_str(&result->reply->body));
    relay_free(relay);
}

/* If no engine has the response, any one can say so in its own words. */
static struct engine *choose_engine(const struct relay *relay)
{
    struct engine *home = stored_engine(relay->daemon, buf_str(&relay->id));
    FOR_EACH_ENGINE (engine, relay->daemon->fleet)
        if (!home && engine_is_there(engine) && !engine->retired && engine_speaks(engine, ROUTE_RESPONSES))
            home = engine;
    return home;
}

static void pass_on(struct response_search *search)
{
    static const struct http_call_handler handler = {on_head, on_data, on_done};
    struct relay *relay = CONTAINER_OF(search, struct relay, search);
    struct engine *engine = choose_engine(relay);
    if (!engine || !engine_is_there(engine)) {
        http_reply_error(relay->exchange, 503, "response_unreachable", "%s is not up; see /tailgate/v1/status",
                         engine ? engine->url : "whichever engine has the response");
        relay_free(relay);
        return;
    }
    const struct http_message *message = http_request_of(relay->exchange);
    struct buf *headers = &relay->daemon->headers;
    headers->len = 0;
    daemon_put_headers(relay->daemon, engine, message, generation_header_is_ours, headers);
    struct http_request request = {.method = stored_response_method(message),
                                   .target = http_target(message),
                                   .headers = buf_str(headers),
                                   .max_body = relay->daemon->options.max_reply,
                                   .retry_stale = true};
    relay->engine = engine_ref(engine);
    relay->http = http_call_start(engine->origin, &request, &handler, relay);
}

static struct daemon *pool_of(const struct pools *pools, const struct http_message *request, struct str id)
{
    FOR_EACH_POOL (pool, pools)
        if (stored_engine(pool, id))
            return pool;
    char *name = pool_choice_named(request);
    struct daemon *named = name ? pools_find(pools, str_from(name)) : NULL;
    free(name);
    return named ? named : pools_default(pools);
}

static void on_complete(void *arg, struct http_exchange *exchange)
{
    struct relay *relay = arg;
    struct str id = STR_NONE, action;
    split_path(http_request_of(exchange), &id, &action);
    url_decode(id, false, &relay->id);
    id = buf_str(&relay->id);
    relay->daemon = pool_of(relay->daemon->pools, http_request_of(exchange), id);
    if (memchr(id.ptr, '/', id.len) || str_is(id, ".") || str_is(id, "..")) { /* It could reach another route. */
        http_reply_error(exchange, 400, "invalid_field", "the id of a response must be one segment of a path");
        relay_free(relay);
    } else if (!response_search_start(&relay->search, relay->daemon, id, pass_on)) {
        pass_on(&relay->search);
    }
}

void stored_response_route(struct daemon *daemon, struct http_exchange *exchange)
{
    static const struct http_handler handler = {.complete = on_complete, .gone = relay_free, .drained = on_drained};
    struct relay *relay = mem_zalloc(sizeof *relay);
    *relay = (struct relay){.daemon = daemon, .exchange = exchange};
    http_accept(exchange, &handler, relay);
}
