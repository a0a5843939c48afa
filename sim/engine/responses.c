#include "sim/engine/responses.h"

#include "base/json/splice.h"
#include "sim/engine/agent_replies.h"
#include "sim/engine/generation.h"

#include <stdlib.h>

#define MOST_STORED 4096

struct sim_response *sim_response_find(const struct sim_engine *engine, struct str id)
{
    LIST_FOR_EACH (response, &engine->responses, struct sim_response, link)
        if (str_is(id, response->id))
            return response;
    return NULL;
}

static void forget_oldest(struct sim_engine *engine)
{
    struct sim_response *oldest = LIST_FIRST_OF(&engine->responses, struct sim_response, link);
    list_remove(&engine->responses, &oldest->link);
    buf_free(&oldest->json);
    VEC_FREE(&oldest->tokens);
    free(oldest->id);
    free(oldest);
}

void sim_response_store(const struct sim_generation *generation)
{
    struct sim_engine *engine = generation->engine;
    if (generation->body.route != ROUTE_RESPONSES || str_is(body_get(&generation->body, BODY_STORE), "false"))
        return;
    struct sim_response *response = sim_response_find(engine, str_from(generation->id));
    if (!response) {
        response = mem_zalloc(sizeof *response);
        response->id = mem_strdup(generation->id);
        list_append(&engine->responses, &response->link);
    }
    if (response->cancelled)
        return;
    response->json.len = response->tokens.count = 0;
    sim_write_agent_reply(generation, &response->json);
    VEC_FOR_EACH (token, &generation->choices.items->tokens)
        VEC_ADD(&response->tokens, *token);
    if (engine->responses.count > MOST_STORED)
        forget_oldest(engine);
}

/* Returns false if the response has ended. */
static bool cancel(struct sim_response *response)
{
    struct str json = buf_str(&response->json), status = json_get(json, "status");
    if (!json_string_is(status, "queued") && !json_string_is(status, "in_progress"))
        return false;
    size_t start = (size_t)(status.ptr - json.ptr);
    struct splice splice = {0};
    struct buf changed = {0};
    buf_add_text(splice_replace(&splice, (struct json_span){start, start + status.len, 0}), "\"cancelled\"");
    splice_apply(&splice, json, &changed);
    splice_free(&splice);
    buf_free(&response->json);
    response->json = changed;
    response->cancelled = true;
    return true;
}

bool sim_response_serve(struct sim_engine *engine, struct http_exchange *exchange)
{
    const struct http_message *request = http_request_of(exchange);
    struct str id = http_path(request);
    if (!str_skip(&id, "/v1/responses/"))
        return false;
    bool cancels = str_skip_end(&id, "/cancel");
    struct sim_response *response = sim_response_find(engine, id);
    if (strcmp(request->method, cancels ? "POST" : "GET") != 0) {
        http_reply(exchange, 405, HTTP_JSON, STR("{\"detail\":\"Method Not Allowed\"}"));
    } else if (!response) {
        http_reply_error(exchange, 404, "simulated", "There is no response %.*s.", STR_ARG(id));
    } else if (cancels && !cancel(response)) {
        http_reply_error(exchange, 400, "simulated", "The response has ended.");
    } else {
        http_reply(exchange, 200, HTTP_JSON, buf_str(&response->json));
        char *own = mem_strdup(response->id);
        if (cancels)
            sim_abort(engine, str_from(own), false);
        free(own);
    }
    return true;
}

void sim_responses_free(struct sim_engine *engine)
{
    while (engine->responses.count)
        forget_oldest(engine);
}
