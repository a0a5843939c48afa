#include "dispatch/aborts.h"

#include "base/json_write.h"
#include "dispatch/call.h"

#include <stdlib.h>

#define REPEAT_NS (250 * MILLISECOND)

static void mark(struct request *request, uint64_t until_serial)
{
    struct daemon *daemon = request->daemon;
    for (uint32_t i = 0; i < request->sample_count; i++)
        request->samples[i].aborted |= request->samples[i].job.serial <= until_serial;
    daemon->aborts_due = true;
    daemon_poke(daemon);
    if (!daemon->abort_timer.due_ns)
        timer_after(&daemon->abort_timer, REPEAT_NS);
}

void aborts_mark_until(struct daemon *daemon, uint64_t serial)
{
    LIST_FOR_EACH (request, &daemon->requests, struct request, link)
        mark(request, serial);
}

/* SGLang aborts by prefix. vLLM puts its route's prefix before the client's id, and an index after a completion's. */
static bool is_named(const struct request *request, const char *name, bool sglang)
{
    char *own = json_string_dup(body_get(&request->body, sglang ? BODY_RID : BODY_REQUEST_ID));
    struct str header = http_header(request->message, "x-request-id"), rest = str_from(name);
    struct str id = header.ptr && !sglang ? header : str_from(own);
    if (!sglang && !str_skip(&rest, "generate-tokens-") && !str_skip(&rest, "chatcmpl-") && str_skip(&rest, "cmpl-") &&
        rest.len == id.len + strlen("-0") && rest.ptr[id.len] == '-')
        rest.len = id.len;
    bool named = id.len && rest.len && (sglang ? str_starts(id, name) : str_equal(id, rest));
    free(own);
    return named;
}

static void mark_named(struct daemon *daemon, struct str id, bool sglang)
{
    char *name = json_string_dup(id);
    LIST_FOR_EACH (request, &daemon->requests, struct request, link)
        if (is_named(request, name, sglang))
            mark(request, UINT64_MAX);
    free(name);
}

void aborts_mark(struct daemon *daemon, struct str json, bool sglang)
{
    struct str ids = json_get(json, "request_ids");
    if (sglang ? json_is_true(json_get(json, "abort_all")) : json.ptr && !json_first(ids).ptr)
        aborts_mark_until(daemon, UINT64_MAX);
    else if (sglang)
        mark_named(daemon, json_get(json, "rid"), true);
    for (struct str rest = json_elements(ids), id; !sglang && json_next(&rest, NULL, &id);)
        mark_named(daemon, id, false);
}

void aborts_repeat(void *arg)
{
    struct daemon *daemon = arg;
    LIST_FOR_EACH (request, &daemon->requests, struct request, link) {
        for (uint32_t i = 0; i < request->sample_count; i++) {
            const struct call *call = request->samples[i].call;
            if (!request->samples[i].aborted || !call || !call->own_id || !call->rank->engine->facts.can_abort ||
                !call->rank->engine->facts.kind->abort)
                continue;
            if (call->rank->engine->errands.count <= engine_in_flight(call->rank->engine)) /* it keeps up */
                engine_abort(call->rank->engine, request->body.route, call->id);
            timer_after(&daemon->abort_timer, REPEAT_NS);
        }
    }
}

/* What follows is an engine's reply to a call that it aborted before its first token. */

static uint64_t context_tokens(const struct sample *sample)
{
    return (uint64_t)sample->job.spec.prompt_tokens + (sample->joiner ? sample->joiner->held_tokens : 0);
}

static void write_sglang(const struct sample *sample, struct buf *out)
{
    const struct request *request = sample->request;
    const struct placement *placement = sample_placement(sample);
    struct str rid = body_get(&request->body, BODY_RID);
    json_open_object(out, NULL);
    buf_add_text(out, "\"text\":\"\",\"output_ids\":[],\"meta_info\":{");
    if (json_type_of(rid) == JSON_STRING)
        json_put_raw(out, "id", rid);
    else
        json_put_text(out, "id", request->id);
    json_put_raw(out, "finish_reason", STR("{\"type\":\"abort\",\"message\":\"Abort in waiting queue\"}"));
    json_put_text(out, "weight_version", placement ? placement->version : request->daemon->fleet->version);
    json_put_int(out, "prompt_tokens", (int64_t)context_tokens(sample));
    json_put_int(out, "completion_tokens", 0);
    if (json_is_true(json_get(body_get(&request->body, BODY_ROOT), "return_logprob")))
        buf_add_text(out, ",\"input_token_logprobs\":[],\"output_token_logprobs\":[]");
    if (json_is_true(body_get(&request->body, BODY_RETURN_EXPERTS)))
        json_put_text(out, "routed_experts", "");
    buf_add_text(out, "}}");
}

static void write_choice(const struct sample *sample, uint32_t index, struct str prompt, struct buf *out)
{
    const struct body *body = &sample->request->body;
    struct str logprobs = json_get(body_get(body, BODY_PARAMS), "logprobs");
    json_open_object(out, NULL);
    json_put_int(out, "index", index);
    if (body->route == ROUTE_COMPLETIONS)
        json_put_text(out, "text", "");
    else if (body->route == ROUTE_CHAT)
        json_put_raw(out, body->streamed ? "delta" : "message", STR("{\"role\":\"assistant\",\"content\":\"\"}"));
    json_put_raw(out, "logprobs",
                 !json_given(logprobs) || str_is(logprobs, "false") ? STR("null")
                 : body->route == ROUTE_COMPLETIONS
                     ? STR("{\"text_offset\":[],\"token_logprobs\":[],\"tokens\":[],\"top_logprobs\":[]}")
                     : STR("{\"content\":[]}"));
    json_put_text(out, "finish_reason", "abort");
    bool asked_ids = json_is_true(json_get(body_get(body, BODY_ROOT), "return_token_ids"));
    if (asked_ids || body->route == ROUTE_VLLM_GENERATE)
        json_put_raw(out, "token_ids", STR("[]"));
    if (asked_ids && body->route == ROUTE_COMPLETIONS)
        json_put_raw(out, "prompt_token_ids", json_type_of(prompt) == JSON_ARRAY ? prompt : STR("null"));
    json_close_object(out);
}

static void write_choices(const struct sample *sample, struct buf *out)
{
    const struct request *request = sample->request;
    const struct body *body = &request->body;
    struct str prompt = sample->prompt, batch = json_elements(body_get(body, body_prompt_field(body)));
    json_open_object(out, NULL);
    json_put_text(out, body->route == ROUTE_VLLM_GENERATE ? "request_id" : "id", request->id);
    if (body->route != ROUTE_VLLM_GENERATE) {
        json_put_text(out, "object",
                      body->route == ROUTE_COMPLETIONS ? "text_completion"
                      : body->streamed                 ? "chat.completion.chunk"
                                                       : "chat.completion");
        json_put_int(out, "created", (int64_t)clock_to_unix(clock_now()));
        json_put_raw(out, "model", json_given(body_get(body, BODY_MODEL)) ? body_get(body, BODY_MODEL) : STR("\"\""));
    }
    json_open_array(out, "choices");
    for (uint32_t i = 0; i < sample->job.spec.width; i++) {
        if (body->batched && !request->split && i % body->n == 0)
            json_next(&batch, NULL, &prompt);
        write_choice(sample, i, prompt, out);
    }
    json_close_array(out);
    json_open_object(out, "usage");
    json_put_int(out, "prompt_tokens", (int64_t)context_tokens(sample));
    json_put_int(out, "total_tokens", (int64_t)context_tokens(sample));
    json_put_int(out, "completion_tokens", 0);
    buf_add_text(out, "}}");
}

static void write_reply(const struct sample *sample, struct buf *out)
{
    const struct request *request = sample->request;
    bool listed = !request->split && !request->body.streamed && (request->body.batched || request->body.n > 1);
    if (request->body.route != ROUTE_SGLANG_GENERATE) {
        write_choices(sample, out);
        return;
    }
    buf_add(out, "[", listed);
    for (uint32_t i = 0; i < (listed ? sample->job.spec.width : 1); i++)
        write_sglang(sample, out);
    buf_add(out, "]", listed);
}

static void end_aborted(struct sample *sample)
{
    struct buf bare = {0}, text = {0};
    struct reply reply;
    bool streamed = sample->request->body.streamed;
    write_reply(sample, &bare);
    buf_add_text(&text, streamed ? "data: " : "");
    if (sample->joiner && reply_read(&reply, buf_str(&bare), NULL, streamed))
        joiner_close(sample->joiner, &reply, false, STR_NONE, &text);
    else
        buf_add_str(&text, buf_str(&bare));
    struct delivery delivery = {200, HTTP_JSON, buf_str(&text)};
    if (streamed) {
        buf_add_text(&text, "\n\n");
        sample->request->frame(sample, buf_str(&text));
        sample->request->frame(sample, STR("data: [DONE]\n\n"));
        delivery = (struct delivery){200, STR("Content-Type: text/event-stream\r\n"), STR_NONE};
    }
    sample_end(sample, &(struct sample_ending){.finish = FINISH_ABORT, .delivery = delivery});
    buf_free(&bare);
    buf_free(&text);
}

/* With a status of 200, only a request's last ending frees it. */
void aborts_sweep(struct daemon *daemon)
{
    daemon->aborts_due = false;
    LIST_FOR_EACH (request, &daemon->requests, struct request, link) {
        for (uint32_t i = 0, live = request->live; live && i < request->sample_count; i++) {
            struct sample *sample = &request->samples[i];
            if (sample->aborted && sample->job.state != JOB_ENDED && sample->job.state != JOB_RUNNING) {
                live--;
                end_aborted(sample);
            }
        }
    }
}
