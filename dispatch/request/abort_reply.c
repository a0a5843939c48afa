#include "dispatch/request/abort_reply.h"

#include "base/json/write.h"
#include "dispatch/request/spans.h"

static uint64_t context_tokens(const struct sample *sample)
{
    return (uint64_t)sample->job.spec.prompt_tokens + (sample->joiner ? sample->joiner->held_tokens : 0);
}

static void write_sglang(const struct sample *sample, struct buf *out)
{
    const struct request *request = sample->request;
    const char *version = spans_last_version(sample, 1);
    struct str rid = body_get(&request->body, BODY_RID);
    json_open_object(out, NULL);
    buf_add_text(out, "\"text\":\"\",\"output_ids\":[],\"meta_info\":{");
    if (json_type_of(rid) == JSON_STRING)
        json_put_raw(out, "id", rid);
    else
        json_put_text(out, "id", request->id);
    json_put_raw(out, "finish_reason", STR("{\"type\":\"abort\",\"message\":\"Abort in waiting queue\"}"));
    json_put_text(out, "weight_version", version ? version : request->daemon->fleet->weights->version);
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

void abort_reply_write(const struct sample *sample, struct buf *out)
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
