#include "sim/engine/rendering.h"

#include "base/json/write.h"
#include "protocol/derender.h"
#include "protocol/stop_strings.h"

typedef VEC(uint32_t) token_list;

uint32_t sim_reasoning_tokens(const uint32_t *tokens, size_t count)
{
    uint32_t reasoning = 0;
    while (reasoning < count && tokens[reasoning] >= SIM_FIRST_WORD_TOKEN)
        reasoning++;
    return reasoning;
}

const char *sim_put_parsed_message(struct buf *out, struct str chat, struct str text, enum finish finish)
{
    size_t reasoning = 0;
    while (reasoning < text.len && !(text.ptr[reasoning] & 0x80))
        reasoning++;
    struct str rest = str_slice(text, reasoning, text.len), tool = json_first(json_get(chat, "tools"));
    bool calls =
        tool.ptr && rest.len && finish == FINISH_STOP && !json_string_is(json_get(chat, "tool_choice"), "none");
    json_open_object(out, "message");
    json_put_text(out, "role", "assistant");
    json_put_str(out, "content", calls || !rest.len ? STR_NONE : rest);
    json_put_str(out, "reasoning", str_slice(text, 0, reasoning));
    if (calls) {
        struct str name = json_get(json_get(tool, "function"), "name");
        buf_add_text(out, ",\"tool_calls\":[{\"id\":\"chatcmpl-tool-0\",\"type\":\"function\",\"function\":{");
        json_put_raw(out, "name", name.ptr ? name : STR("null"));
        json_put_str(out, "arguments", rest);
        buf_add_text(out, "}}]");
    }
    json_close_object(out);
    return calls ? "tool_calls" : finish_name(finish);
}

/* It gives only what tailgate reads. A tool named "constrained" stands for one that the parser has a grammar for. */
static void put_rendered(struct sim_call *call, struct str ids)
{
    struct str stops = stop_strings_of(json_get(call->json, "stop"));
    struct str tool = json_get(json_get(json_first(json_get(call->json, "tools")), "function"), "name");
    json_open_object(&call->out, NULL);
    json_put_raw(&call->out, "token_ids", ids.ptr ? ids : STR("[1000]"));
    json_open_object(&call->out, "sampling_params");
    json_put_int(&call->out, "max_tokens", SIM_CONTEXT_TOKENS - 1);
    json_put_bool(&call->out, "skip_special_tokens", !call->engine->options->parser);
    json_put_raw(&call->out, "structured_outputs", json_string_is(tool, "constrained") ? STR("{}") : STR("null"));
    json_open_array(&call->out, "stop");
    buf_add_str(&call->out, stops);
    buf_add_text(&call->out, "]}}");
}

static int render_text(struct sim_call *call)
{
    buf_add_char(&call->out, '[');
    put_rendered(call, STR_NONE);
    return sim_say(call, 200, "]");
}

static int render_chat(struct sim_call *call)
{
    put_rendered(call, json_get(json_get(call->json, "kv_transfer_params"), "prompt_token_ids"));
    return 200;
}

/* Appends the text of the response's one choice. */
static enum finish spell(struct str response, struct str request, token_list *tokens, struct buf *text)
{
    struct str choice = json_first(json_get(response, "choices")), stop = json_get(choice, "stop_reason");
    struct str named = json_get(choice, "finish_reason");
    enum finish finish = json_string_is(named, "length")  ? FINISH_LENGTH
                         : json_string_is(named, "abort") ? FINISH_ABORT
                                                          : FINISH_STOP;
    bool keeps_stop = json_is_true(json_get(request, "include_stop_str_in_output"));
    struct buf bytes = {0};
    for (struct str rest = json_elements(json_get(choice, "token_ids")), id; json_next(&rest, NULL, &id);) {
        VEC_ADD(tokens, json_count_or(id, 0));
        if (rest.len || keeps_stop || json_type_of(stop) != JSON_NUMBER)
            sim_token_bytes(json_count_or(id, 0), &bytes);
    }
    bytes.len -= sim_unfinished_bytes(buf_str(&bytes));
    sim_repair_text(buf_str(&bytes), text);
    size_t checked = tokens->count ? sim_length_before(buf_str(text), tokens->items[tokens->count - 1]) : 0;
    struct stop_match match = stop_strings_find(stop, buf_str(text), checked, STOP_THAT_ENDS_FIRST);
    if (match.stop.ptr)
        text->len = keeps_stop ? match.end : match.start;
    buf_free(&bytes);
    return finish;
}

static int derender_text(struct sim_call *call)
{
    buf_add_text(&call->out, "{\"choices\":[");
    for (struct str rest = json_elements(json_get(call->json, "generate_responses")), response;
         json_next(&rest, NULL, &response);) {
        token_list tokens = {0};
        struct buf text = {0};
        spell(response, json_get(call->json, "completion_request"), &tokens, &text);
        json_open_object(&call->out, NULL);
        json_put_str(&call->out, "text", buf_str(&text));
        json_close_object(&call->out);
        VEC_FREE(&tokens);
        buf_free(&text);
    }
    return sim_say(call, 200, "]}");
}

static int derender_chat(struct sim_call *call)
{
    struct str chat = json_get(call->json, "chat_request");
    bool parses = call->engine->options->parser;
    if (parses && !json_given(chat))
        return sim_refuse(call, 400, "a parser needs the chat_request");
    token_list tokens = {0};
    struct buf text = {0};
    enum finish finish = spell(json_get(call->json, "generate_response"), chat, &tokens, &text);
    const char *reason = finish_name(finish);
    buf_add_text(&call->out, "{\"choices\":[{");
    if (parses) {
        reason = sim_put_parsed_message(&call->out, chat, buf_str(&text), finish);
    } else {
        buf_add_text(&call->out, "\"message\":{\"role\":\"assistant\"");
        json_put_str(&call->out, "content", buf_str(&text));
        json_close_object(&call->out);
    }
    json_put_text(&call->out, "finish_reason", reason);
    buf_printf(&call->out, "}],\"usage\":{\"completion_tokens_details\":{\"reasoning_tokens\":%u}}}",
               parses ? sim_reasoning_tokens(tokens.items, tokens.count) : 0);
    VEC_FREE(&tokens);
    buf_free(&text);
    return 200;
}

/* It only counts, and takes each byte for a token. */
static int tokenize(struct sim_call *call)
{
    buf_add_text(&call->out, "{\"count\":[");
    for (struct str rest = json_elements(json_get(call->json, "prompt")), text; json_next(&rest, NULL, &text);)
        json_put_int(&call->out, NULL, (int64_t)json_unquoted(text).len);
    return sim_say(call, 200, "]}");
}

const struct sim_route sim_vllm_rendering_routes[] = {
    {"/v1/completions/render", render_text, 0},
    {RENDER_CHAT_PATH, render_chat, 0},
    {DERENDER_TEXT_PATH, derender_text, 0},
    {DERENDER_CHAT_PATH, derender_chat, 0},
    {0},
};

const struct sim_route sim_sglang_rendering_routes[] = {{"/tokenize", tokenize, 0}, {0}};
