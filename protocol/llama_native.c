#include "protocol/llama_native.h"

#include "base/json/json.h"
#include "base/json/write.h"
#include "protocol/text_join.h"

bool llama_reply_read(struct str text, struct llama_reply *reply)
{
    *reply = (struct llama_reply){0};
    for (struct str rest = json_members(json_parse(text, NULL)), key, value; json_next(&rest, &key, &value);) {
        if (json_string_is(key, "tokens"))
            reply->tokens = value;
        else if (json_string_is(key, "content"))
            reply->content = value;
        else if (json_string_is(key, "completion_probabilities"))
            reply->probabilities = value;
        else if (json_string_is(key, "model"))
            reply->model = value;
        else if (json_string_is(key, "timings"))
            reply->timings = value;
        else if (json_string_is(key, "tokens_evaluated"))
            reply->prompt_tokens = json_count_or(value, 0);
        else if (json_string_is(key, "stop_type"))
            reply->hit_limit = json_string_is(value, "limit");
    }
    for (struct str rest = json_elements(reply->tokens), id; json_next(&rest, NULL, &id);)
        reply->token_count++;
    struct buf content = {0};
    bool sound = json_type_of(reply->tokens) == JSON_ARRAY && json_decode(reply->content, &content);
    reply->ends_inside_character = text_ends_inside_character(buf_str(&content));
    buf_free(&content);
    return sound;
}

static void put_usage(const struct llama_reply *reply, struct buf *out)
{
    json_open_object(out, "usage");
    json_put_int(out, "completion_tokens", reply->token_count);
    json_put_int(out, "prompt_tokens", reply->prompt_tokens);
    json_put_int(out, "total_tokens", (int64_t)reply->prompt_tokens + reply->token_count);
    json_open_object(out, "prompt_tokens_details");
    json_put_int(out, "cached_tokens", json_count_or(json_get(reply->timings, "cache_n"), 0));
    buf_add_text(out, "}}");
}

void llama_reply_write(const struct llama_reply *reply, unsigned parts, const char *id, const char *build,
                       int64_t created, struct buf *out)
{
    bool tokens = parts & LLAMA_TOKENS, ending = parts & LLAMA_ENDING;
    buf_add_text(out, "{\"choices\":[{");
    json_put_raw(out, "text", tokens ? reply->content : STR("\"\""));
    json_put_int(out, "index", 0);
    if (tokens && json_elements(reply->probabilities).len) {
        json_open_object(out, "logprobs");
        json_put_raw(out, "content", reply->probabilities);
        json_close_object(out);
    } else {
        json_put_text(out, "logprobs", NULL);
    }
    json_put_text(out, "finish_reason", !ending ? NULL : reply->hit_limit ? "length" : "stop");
    json_put_raw(out, "token_ids", tokens ? reply->tokens : STR("[]"));
    buf_add_text(out, "}]");
    json_put_int(out, "created", created);
    json_put_raw(out, "model", reply->model.ptr ? reply->model : STR("null"));
    json_put_text(out, "system_fingerprint", build);
    json_put_text(out, "object", "text_completion");
    if (ending)
        put_usage(reply, out);
    json_key(out, "id");
    buf_printf(out, "\"chatcmpl-%s\"", id);
    if (ending && reply->timings.ptr)
        json_put_raw(out, "timings", reply->timings);
    json_close_object(out);
}
