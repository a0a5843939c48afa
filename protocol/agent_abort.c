#include "protocol/agent_abort.h"

#include "base/json/write.h"
#include "protocol/agent_reply.h"
#include "protocol/sse.h"

static void put_usage(const struct aborted_call *call, uint64_t output_tokens, struct buf *out)
{
    json_open_object(out, "usage");
    json_put_int(out, "input_tokens", call->prompt_tokens);
    json_put_int(out, "output_tokens", (int64_t)output_tokens);
    if (call->body->route == ROUTE_RESPONSES)
        json_put_int(out, "total_tokens", call->prompt_tokens + (int64_t)output_tokens);
    json_close_object(out);
}

/* `status` is that of a response. A message has no word for an abort, and like vLLM's it gives no reason. */
static void put_reply(const struct aborted_call *call, const char *key, const char *status, uint64_t output_tokens,
                      struct buf *out)
{
    struct str model = body_get(call->body, BODY_MODEL);
    json_open_object(out, key);
    json_put_text(out, "id", call->id);
    json_put_raw(out, "model", json_type_of(model) == JSON_STRING ? model : STR("\"\""));
    if (call->body->route == ROUTE_RESPONSES) {
        json_put_int(out, "created_at", call->created);
        json_put_text(out, "status", status);
        buf_add_text(out, ",\"object\":\"response\",\"output\":[],\"tools\":[],\"tool_choice\":\"auto\","
                          "\"parallel_tool_calls\":true");
    } else {
        buf_add_text(out, ",\"type\":\"message\",\"role\":\"assistant\",\"content\":[],\"stop_reason\":null");
    }
    put_usage(call, output_tokens, out);
    json_close_object(out);
}

void agent_abort_write(const struct aborted_call *call, bool begun, uint64_t output_tokens, struct buf *out)
{
    bool is_response = call->body->route == ROUTE_RESPONSES;
    if (!call->body->streamed) {
        put_reply(call, NULL, "cancelled", output_tokens, out);
        return;
    }
    if (!begun) {
        sse_open_event(out, is_response ? "response.created" : "message_start");
        put_reply(call, is_response ? "response" : "message", "in_progress", 0, out);
        sse_close_event(out);
    }
    sse_open_event(out, is_response ? "response.incomplete" : "message_delta");
    if (is_response) {
        put_reply(call, "response", "cancelled", output_tokens, out);
    } else {
        json_put_raw(out, "delta", STR("{\"stop_reason\":null,\"stop_sequence\":null}"));
        put_usage(call, output_tokens, out);
    }
    sse_close_event(out);
    buf_add_text(out, is_response ? "" : MESSAGE_STOP_FRAME);
}
