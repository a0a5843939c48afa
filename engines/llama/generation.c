/*
 * Generation calls to llama-server. It gives complete ids only on its own /completion, so a call that is to be cut goes
 * there, and its reply is turned into what /v1/completions gives.
 */
#include "engines/generation.h"

#include "base/json/write.h"
#include "protocol/rewrite.h"
#include "protocol/sse.h"
#include "protocol/text_join.h"

struct native_reply {
    struct str tokens, content, probabilities, model, timings;
    uint32_t token_count, prompt_tokens;
    bool hit_limit, ends_inside_character;
};

/* A whole reply has both parts. A stream has a frame for each. */
enum part { PART_TOKENS = 1, PART_ENDING = 2 };

/* /completion reads the rest of an OpenAI body as it is. */
static void address(struct generation_call *call, struct splice *body, struct buf *headers)
{
    (void)headers;
    const struct json_span root = call->body->at[BODY_ROOT], absent = {0};
    if (!call->limit)
        return;
    if (call->body->streamed)
        buf_add_text(rewrite_field(call->body, BODY_STREAM, body), "false");
    buf_add_text(splice_set(body, root, "return_tokens", absent), "true");
    buf_add_u64(splice_set(body, root, "n_probs", absent), json_count_or(body_get(call->body, BODY_LOGPROBS), 0));
    buf_add_text(splice_set(body, root, "response_fields", absent),
                 "[\"tokens\",\"content\",\"stop_type\",\"model\",\"completion_probabilities\",\"tokens_evaluated\","
                 "\"timings\"]");
}

static bool returns_ids(const struct body *body)
{
    return body->route != ROUTE_COMPLETIONS;
}

/* Returns false if it is not such a reply. The result borrows from `text`. */
static bool read_reply(struct str text, struct native_reply *reply)
{
    *reply = (struct native_reply){0};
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

static void put_usage(const struct native_reply *reply, struct buf *out)
{
    json_open_object(out, "usage");
    json_put_int(out, "completion_tokens", reply->token_count);
    json_put_int(out, "prompt_tokens", reply->prompt_tokens);
    json_put_int(out, "total_tokens", (int64_t)reply->prompt_tokens + reply->token_count);
    json_open_object(out, "prompt_tokens_details");
    json_put_int(out, "cached_tokens", json_count_or(json_get(reply->timings, "cache_n"), 0));
    buf_add_text(out, "}}");
}

/* Writes what /v1/completions would have sent, with the ids added as `token_ids`. */
static void write_parts(const struct generation_call *call, const struct native_reply *reply, unsigned parts,
                        int64_t created, struct buf *out)
{
    bool tokens = parts & PART_TOKENS, ending = parts & PART_ENDING;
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
    json_put_text(out, "system_fingerprint", call->engine->build);
    json_put_text(out, "object", "text_completion");
    if (ending)
        put_usage(reply, out);
    json_key(out, "id");
    buf_printf(out, "\"chatcmpl-%s\"", call->id);
    if (ending && reply->timings.ptr)
        json_put_raw(out, "timings", reply->timings);
    json_close_object(out);
}

static enum translation translate(const struct generation_call *call, struct buf *reply)
{
    struct native_reply native;
    if (!read_reply(buf_str(reply), &native))
        return TRANSLATION_UNREADABLE;
    if (native.hit_limit && native.token_count >= call->limit && native.ends_inside_character)
        return TRANSLATION_NEEDS_MORE_TOKENS; /* llama-server cannot begin inside a character. */
    struct buf source = buf_take(reply);
    int64_t created = (int64_t)clock_to_unix(clock_now());
    if (call->body->streamed) {
        for (unsigned part = PART_TOKENS; part <= PART_ENDING; part++) {
            buf_add_text(reply, "data: ");
            write_parts(call, &native, part, created, reply);
            buf_add_text(reply, "\n\n");
        }
        buf_add_text(reply, SSE_DONE_FRAME);
    } else {
        write_parts(call, &native, PART_TOKENS | PART_ENDING, created, reply);
    }
    buf_free(&source);
    return TRANSLATION_DONE;
}

const struct generation_api generation_llama = {
    .dialect = {.seeds_by_index = true, .negative_limit_is_none = true},
    .stops_at_context_end = true,
    .address = address,
    .returns_ids = returns_ids,
    .piece_path = "/completion",
    .translate = translate,
};
