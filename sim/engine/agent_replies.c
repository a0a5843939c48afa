/* Like the real engines, vLLM calls an aborted response completed, and SGLang gives an aborted message a natural end.
 */
#include "sim/engine/agent_replies.h"

#include "base/json/write.h"
#include "protocol/agent_reply.h"
#include "protocol/sse.h"

static const char *status_of(const struct sim_generation *generation)
{
    enum finish finish = generation->choices.items->finish;
    if (!finish)
        return generation->body.background && !generation->body.streamed ? "queued" : "in_progress";
    return finish == FINISH_LENGTH                                      ? "incomplete"
           : finish == FINISH_ABORT && !sim_is_vllm(generation->engine) ? "failed"
                                                                        : "completed";
}

static const char *stop_reason_of(const struct sim_generation *generation)
{
    enum finish finish = generation->choices.items->finish;
    if (!finish || (finish == FINISH_ABORT && sim_is_vllm(generation->engine)))
        return NULL;
    return finish == FINISH_LENGTH ? "max_tokens" : "end_turn";
}

static void put_usage(struct buf *out, const struct sim_generation *generation, uint32_t output_tokens)
{
    uint32_t input_tokens = generation->choices.items->prompt_tokens;
    json_open_object(out, "usage");
    json_put_int(out, "input_tokens", input_tokens);
    json_put_int(out, "output_tokens", output_tokens);
    if (generation->body.route == ROUTE_RESPONSES)
        json_put_int(out, "total_tokens", (int64_t)input_tokens + output_tokens);
    json_close_object(out);
}

static void put_text_part(struct buf *out, const char *key, const char *type, struct str text)
{
    json_open_object(out, key);
    json_put_text(out, "type", type);
    json_put_str(out, "text", text);
    json_close_object(out);
}

/* This is a response's one item. Its text is left out unless it is `whole`. */
static void put_item(struct buf *out, const char *key, const struct sim_generation *generation, bool whole)
{
    json_open_object(out, key);
    buf_add_text(out, "\"id\":\"msg_0\",\"type\":\"message\",\"role\":\"assistant\"");
    json_put_text(out, "status", whole ? "completed" : "in_progress");
    json_open_array(out, "content");
    if (whole)
        put_text_part(out, NULL, "output_text", buf_str(&generation->choices.items->text));
    json_close_array(out);
    json_close_object(out);
}

/* Unless it is `whole`, it is written as it was before its first token. */
static void put_response(struct buf *out, const char *key, const struct sim_generation *generation, bool whole)
{
    const char *status = whole || !generation->body.streamed ? status_of(generation) : "in_progress";
    json_open_object(out, key);
    json_put_text(out, "id", generation->id);
    buf_add_text(out, ",\"object\":\"response\",\"model\":\"" SIM_MODEL "\"");
    json_put_int(out, "created_at", (int64_t)clock_to_unix(generation->engine->started_ns));
    json_put_text(out, "status", status);
    if (strcmp(status, "failed") == 0)
        json_put_raw(out, "error", STR("{\"code\":\"server_error\",\"message\":\"Aborted\"}"));
    json_open_array(out, "output");
    if (whole)
        put_item(out, NULL, generation, true);
    json_close_array(out);
    if (whole)
        put_usage(out, generation, sim_output_count(generation->choices.items));
    json_close_object(out);
}

static void put_message(struct buf *out, const char *key, const struct sim_generation *generation, bool whole)
{
    const struct sim_choice *choice = generation->choices.items;
    json_open_object(out, key);
    json_put_text(out, "id", generation->id);
    buf_add_text(out, ",\"type\":\"message\",\"role\":\"assistant\",\"model\":\"" SIM_MODEL "\"");
    json_open_array(out, "content");
    if (whole)
        put_text_part(out, NULL, "text", buf_str(&choice->text));
    json_close_array(out);
    json_put_text(out, "stop_reason", whole ? stop_reason_of(generation) : NULL);
    put_usage(out, generation, whole ? sim_output_count(choice) : 0);
    json_close_object(out);
}

void sim_write_agent_reply(const struct sim_generation *generation, struct buf *out)
{
    (generation->body.route == ROUTE_RESPONSES ? put_response : put_message)(out, NULL, generation,
                                                                             !generation->unfinished);
}

static void open_response_event(struct buf *out, struct sim_generation *generation, const char *type, bool in_part)
{
    sse_open_event(out, type);
    json_put_int(out, "sequence_number", generation->events++);
    buf_add_text(out, in_part ? ",\"item_id\":\"msg_0\",\"output_index\":0,\"content_index\":0" : "");
}

static void write_response_events(struct sim_generation *generation, struct str news, struct buf *out)
{
    if (!generation->choices.items->told_prompt) {
        open_response_event(out, generation, "response.created", false);
        put_response(out, "response", generation, false);
        sse_close_event(out);
        open_response_event(out, generation, "response.output_item.added", false);
        json_put_int(out, "output_index", 0);
        put_item(out, "item", generation, false);
        sse_close_event(out);
        open_response_event(out, generation, "response.content_part.added", true);
        put_text_part(out, "part", "output_text", STR(""));
        sse_close_event(out);
    }
    if (news.len) {
        open_response_event(out, generation, "response.output_text.delta", true);
        json_put_str(out, "delta", news);
        json_put_raw(out, "logprobs", STR("[]"));
        sse_close_event(out);
    }
    if (generation->unfinished)
        return;
    struct buf type = {0};
    buf_printf(&type, "response.%s", status_of(generation));
    open_response_event(out, generation, buf_text(&type), false);
    put_response(out, "response", generation, true);
    sse_close_event(out);
    buf_free(&type);
}

static void open_block_event(struct buf *out, const char *type)
{
    sse_open_event(out, type);
    json_put_int(out, "index", 0);
}

static void write_message_events(const struct sim_generation *generation, struct str news, struct buf *out)
{
    if (!generation->choices.items->told_prompt) {
        sse_open_event(out, "message_start");
        put_message(out, "message", generation, false);
        sse_close_event(out);
        open_block_event(out, "content_block_start");
        put_text_part(out, "content_block", "text", STR(""));
        sse_close_event(out);
    }
    if (news.len) {
        open_block_event(out, "content_block_delta");
        put_text_part(out, "delta", "text_delta", news);
        sse_close_event(out);
    }
    if (generation->unfinished)
        return;
    open_block_event(out, "content_block_stop");
    sse_close_event(out);
    sse_open_event(out, "message_delta");
    json_open_object(out, "delta");
    json_put_text(out, "stop_reason", stop_reason_of(generation));
    json_close_object(out);
    put_usage(out, generation, sim_output_count(generation->choices.items));
    sse_close_event(out);
    buf_add_text(out, MESSAGE_STOP_FRAME);
}

void sim_write_agent_events(struct sim_generation *generation, struct buf *out)
{
    struct sim_choice *choice = generation->choices.items;
    struct str news = str_slice(buf_str(&choice->text), choice->sent_text, choice->text.len);
    if (generation->body.route == ROUTE_RESPONSES)
        write_response_events(generation, news, out);
    else
        write_message_events(generation, news, out);
    choice->sent_tokens = sim_output_count(choice);
    choice->sent_text = choice->text.len;
    choice->told_prompt = true;
}
