/* The routes of SGLang's router, by which a trainer registers its engines. */
#include "base/hash.h"
#include "base/json/write.h"
#include "base/log.h"
#include "dispatch/routes/route.h"
#include "engines/worker_key.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define OWN_ID "tailgate"
#define ID_BYTES 17

static const char *id_of(const struct engine *engine, char id[ID_BYTES])
{
    snprintf(id, ID_BYTES, "%016" PRIx64, hash_str(str_from(engine->url), 0));
    return id;
}

/* Returns the URL by which the caller reaches us, for free(). */
static char *own_url(struct http_exchange *exchange)
{
    struct str host = http_header(http_request_of(exchange), "host");
    return mem_printf("http://%.*s", STR_ARG(host));
}

static void put_worker(struct buf *json, bool in_full, const char *id, const char *url, bool healthy)
{
    if (!in_full) {
        json_put_text(json, NULL, url);
        return;
    }
    json_open_object(json, NULL);
    json_put_text(json, "id", id);
    json_put_text(json, "url", url);
    json_put_text(json, "worker_type", "regular");
    json_put_bool(json, "is_healthy", healthy);
    json_close_object(json);
}

/* Trainers abort by calling every worker that is listed. We are on the list so that the abort reaches our queue. */
static void workers_list_route(struct daemon *daemon, struct http_exchange *exchange)
{
    bool in_full = str_is(http_path(http_request_of(exchange)), "/workers");
    struct buf json = {0};
    char id[ID_BYTES], *url = own_url(exchange);
    json_open_object(&json, NULL);
    json_open_array(&json, in_full ? "workers" : "urls");
    FOR_EACH_ENGINE (engine, daemon->fleet)
        if (!engine->retired)
            put_worker(&json, in_full, id_of(engine, id), engine->url, !engine_problem(engine));
    put_worker(&json, in_full, OWN_ID, url, true);
    buf_add_text(&json, "]}");
    http_reply_json(exchange, 200, &json);
    free(url);
}

static void reply_with_worker(struct http_exchange *exchange, const struct engine *engine, const char *what)
{
    struct buf json = {0};
    char id[ID_BYTES];
    log_info("a trainer has %s %s", what, engine->url);
    put_worker(&json, true, id_of(engine, id), engine->url, !engine_problem(engine));
    http_reply_json(exchange, 200, &json);
}

/* Returns the text of that name in the query, or else in the body, for free(); or NULL if there is none. */
static char *argument(const struct http_message *request, const char *name)
{
    struct buf text = {0};
    url_decode(query_get(request, name), true, &text);
    char *found =
        text.len ? str_dup(buf_str(&text)) : json_string_dup(json_get(json_parse(buf_str(&request->body), NULL), name));
    buf_free(&text);
    return found;
}

static void workers_add_route(struct daemon *daemon, struct http_exchange *exchange)
{
    const struct http_message *request = http_request_of(exchange);
    struct str body = json_parse(buf_str(&request->body), NULL), type = json_get(body, "worker_type");
    char *url = argument(request, "url"), *key = argument(request, "api_key"), *own = own_url(exchange);
    struct engine *engine = NULL;
    if (!url || strcmp(url, own) == 0)
        http_reply_error(exchange, 400, "invalid_url", "give an engine's url, in the query or in a JSON body");
    else if (json_given(type) && !json_string_is(type, "regular"))
        http_reply_error(exchange, 400, "invalid_field",
                         "the field worker_type must be regular: tailgate does not pair prefill and decode workers");
    else if (key ? !worker_key_is_valid(str_from(key)) : json_given(json_get(body, "api_key")))
        http_reply_error(exchange, 400, "invalid_field",
                         "the field api_key must be a string of up to %d printable ASCII characters, with no space, "
                         "double quote or backslash",
                         MAX_WORKER_KEY_BYTES);
    else
        engine = route_add_engine(daemon->pools, exchange, url);
    if (engine) {
        worker_key_set(engine, key && *key ? key : NULL);
        reply_with_worker(exchange, engine, "registered");
    }
    free(key);
    free(url);
    free(own);
}

/* DELETE /workers/ID takes an escaped URL too, as routers before 0.3 did. */
static void workers_remove_route(struct daemon *daemon, struct http_exchange *exchange)
{
    const struct http_message *request = http_request_of(exchange);
    struct str path = http_path(request);
    struct buf name = {0};
    char id[ID_BYTES], *url = argument(request, "url");
    if (str_skip(&path, "/workers/"))
        url_decode(path, false, &name);
    else
        buf_add_str(&name, str_from(url));
    struct engine *engine = fleet_find(pools_with_engine(daemon->pools, buf_str(&name))->fleet, buf_str(&name));
    FOR_EACH_POOL (pool, daemon->pools)
        FOR_EACH_ENGINE (listed, pool->fleet)
            if (!engine && !listed->retired && str_is(buf_str(&name), id_of(listed, id)))
                engine = listed;
    if (engine) {
        fleet_retire(engine);
        reply_with_worker(exchange, engine, "removed");
    } else {
        http_reply_error(exchange, 404, "unknown_engine", "the fleet has no engine %.*s", STR_ARG(buf_str(&name)));
    }
    free(url);
    buf_free(&name);
}

const struct route_entry workers_routes[] = {
    {"GET", "/workers", .serve = workers_list_route, .scope = SCOPE_TRAINED},
    {"POST", "/workers", .serve = workers_add_route},
    {"DELETE", "/workers/", .serve = workers_remove_route, .is_prefix = true},
    {"GET", "/list_workers", .serve = workers_list_route, .scope = SCOPE_TRAINED},
    {"POST", "/add_worker", .serve = workers_add_route},
    {"POST", "/remove_worker", .serve = workers_remove_route},
    {0}};
