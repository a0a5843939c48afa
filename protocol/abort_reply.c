#include "protocol/abort_reply.h"

#include "base/json/write.h"

/* A negative `index` is left out. */
static void write_generate_reply(const struct aborted_call *call, int64_t index, struct buf *out)
{
    struct str rid = body_get(call->body, BODY_RID);
    json_open_object(out, NULL);
    buf_add_text(out, "\"text\":\"\",\"output_ids\":[],\"meta_info\":{");
    if (json_type_of(rid) == JSON_STRING)
        json_put_raw(out, "id", rid);
    else
        json_put_text(out, "id", call->id);
    json_put_raw(out, "finish_reason", STR("{\"type\":\"abort\",\"message\":\"Abort in waiting queue\"}"));
    json_put_text(out, "weight_version", call->version);
    json_put_int(out, "prompt_tokens", call->prompt_tokens);
    json_put_int(out, "completion_tokens", 0);
    if (json_is_true(json_get(body_get(call->body, BODY_ROOT), "return_logprob")))
        buf_add_text(out, ",\"input_token_logprobs\":[],\"output_token_logprobs\":[]");
    if (json_is_true(body_get(call->body, BODY_RETURN_EXPERTS)))
        json_put_text(out, "routed_experts", "");
    json_close_object(out);
    if (json_is_true(body_get(call->body, BODY_RETURN_IDS)))
        json_put_raw(out, "prompt_token_ids", json_type_of(call->prompt) == JSON_ARRAY ? call->prompt : STR("null"));
    if (index >= 0)
        json_put_int(out, "index", index);
    json_close_object(out);
}

static bool speaks_in_ids(const struct body *body)
{
    return body->route == ROUTE_VLLM_GENERATE || body->route == ROUTE_SKYRL_GENERATE;
}

static void write_choice(const struct aborted_call *call, uint32_t index, struct str prompt, struct buf *out)
{
    const struct body *body = call->body;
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
    if (asked_ids || speaks_in_ids(body))
        json_put_raw(out, call->is_sglangs_chat ? "response_token_ids" : "token_ids", STR("[]"));
    if (asked_ids && (body->route == ROUTE_COMPLETIONS || call->is_sglangs_chat))
        json_put_raw(out, "prompt_token_ids",
                     json_type_of(json_elements(prompt)) == JSON_NUMBER ? prompt : STR("null"));
    json_close_object(out);
}

static void write_choices(const struct aborted_call *call, struct buf *out)
{
    const struct body *body = call->body;
    struct str prompt = call->prompt, batch = json_elements(body_get(body, body_prompt_field(body)));
    json_open_object(out, NULL);
    json_put_text(out, speaks_in_ids(body) ? "request_id" : "id", call->id);
    if (!speaks_in_ids(body)) {
        json_put_text(out, "object",
                      body->route == ROUTE_COMPLETIONS ? "text_completion"
                      : body->streamed                 ? "chat.completion.chunk"
                                                       : "chat.completion");
        json_put_int(out, "created", call->created);
        json_put_raw(out, "model", json_given(body_get(body, BODY_MODEL)) ? body_get(body, BODY_MODEL) : STR("\"\""));
    }
    json_open_array(out, "choices");
    for (uint32_t i = 0; i < call->sequences; i++) {
        if (body->batched && !call->split && i % body->n == 0)
            json_next(&batch, NULL, &prompt);
        write_choice(call, i, prompt, out);
    }
    json_close_array(out);
    if (body->route == ROUTE_CHAT && !call->is_sglangs_chat && json_is_true(body_get(body, BODY_RETURN_IDS)))
        json_put_raw(out, "prompt_token_ids", STR("null"));
    json_open_object(out, "usage");
    json_put_int(out, "prompt_tokens", call->prompt_tokens);
    json_put_int(out, "total_tokens", call->prompt_tokens);
    json_put_int(out, "completion_tokens", 0);
    buf_add_text(out, "}}");
}

bool abort_reply_write(const struct aborted_call *call, uint32_t frame, struct buf *out)
{
    const struct body *body = call->body;
    bool several = body->route == ROUTE_SGLANG_GENERATE && !call->split && (body->batched || body->n > 1);
    if (frame >= (several && body->streamed ? call->sequences : 1))
        return false;
    if (body->route != ROUTE_SGLANG_GENERATE) {
        write_choices(call, out);
    } else if (several && !body->streamed) {
        buf_add_char(out, '[');
        for (uint32_t i = 0; i < call->sequences; i++)
            write_generate_reply(call, -1, out);
        buf_add_char(out, ']');
    } else {
        write_generate_reply(call, several ? (int64_t)frame : -1, out);
    }
    return true;
}
