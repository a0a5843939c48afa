#include "protocol/agent_reply.h"

#define BYTES_PER_TOKEN 4

/* clang-format off */
static const struct json_path input_details[] = {{"cached_tokens", REPLY_CACHED_TOKENS, NULL}, {0}};
/* An old SGLang gives a whole response the usage of a chat. */
static const struct json_path usage[] = {
    {"prompt_tokens", REPLY_PROMPT_TOKENS, NULL}, {"completion_tokens", REPLY_COMPLETION_TOKENS, NULL},
    {"input_tokens", REPLY_PROMPT_TOKENS, NULL}, {"output_tokens", REPLY_COMPLETION_TOKENS, NULL},
    {"input_tokens_details", 0, input_details}, {"cache_read_input_tokens", REPLY_CACHED_TOKENS, NULL},
    {"cache_creation_input_tokens", REPLY_CACHE_WRITES, NULL}, {0}};

static const struct json_path part[] = {{"text", REPLY_DELTA, NULL}, {0}};
static const struct json_path parts[] = {{JSON_EACH, 0, part}, {0}};
static const struct json_path item[] = {{"content", 0, parts}, {"call_id", REPLY_CALL_ID, NULL}, {0}};
static const struct json_path items[] = {{JSON_EACH, 0, item}, {0}};
static const struct json_path announced_item[] = {{"call_id", REPLY_CALL_ID, NULL}, {0}};
static const struct json_path response_so_far[] = {
    {"id", REPLY_ID, NULL}, {"status", REPLY_FINISH, NULL}, {"usage", REPLY_USAGE, usage},
    {"error", REPLY_ERROR, NULL}, {0}};
static const struct json_path response[] = {
    {"id", REPLY_ID, NULL}, {"status", REPLY_FINISH, NULL}, {"usage", REPLY_USAGE, usage},
    {"error", REPLY_ERROR, NULL}, {"output", REPLY_CHOICE, items}, {0}};
static const struct json_path response_event[] = {
    {"type", REPLY_TYPE, NULL}, {"delta", REPLY_DELTA, NULL}, {"item", 0, announced_item},
    {"response", 0, response_so_far}, {"error", REPLY_ERROR, NULL}, {0}};

static const struct json_path block[] = {{"text", REPLY_DELTA, NULL}, {"id", REPLY_CALL_ID, NULL}, {0}};
static const struct json_path blocks[] = {{JSON_EACH, 0, block}, {0}};
static const struct json_path delta[] = {
    {"text", REPLY_DELTA, NULL}, {"thinking", REPLY_REASONING, NULL}, {"partial_json", REPLY_REASONING, NULL},
    {"stop_reason", REPLY_FINISH, NULL}, {0}};
static const struct json_path message_so_far[] = {{"usage", REPLY_USAGE, usage}, {0}};
static const struct json_path message[] = {
    {"content", REPLY_CHOICE, blocks}, {"stop_reason", REPLY_FINISH, NULL}, {"usage", REPLY_USAGE, usage},
    {"error", REPLY_ERROR, NULL}, {0}};
static const struct json_path message_event[] = {
    {"type", REPLY_TYPE, NULL}, {"delta", 0, delta}, {"content_block", 0, block}, {"message", 0, message_so_far},
    {"usage", REPLY_USAGE, usage}, {"error", REPLY_ERROR, NULL}, {0}};

static const struct json_path response_roots[] = {{"", REPLY_ROOT, response}, {"", REPLY_ROOT, response_event}};
static const struct json_path message_roots[] = {{"", REPLY_ROOT, message}, {"", REPLY_ROOT, message_event}};
/* clang-format on */

/* Without a number, the error's kind is in `type` for Anthropic, and in `code` for OpenAI. */
static int status_of(struct str error)
{
    static const struct {
        const char *prefix;
        int status;
    } kinds[] = {{"invalid", 400},           {"authentication", 401}, {"permission", 403}, {"not_found", 404},
                 {"request_too_large", 413}, {"rate_limit", 429},     {"overloaded", 503}};
    struct str code = json_get(error, "code"), kind = json_unquoted(json_given(code) ? code : json_get(error, "type"));
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (str_starts(kind, kinds[i].prefix))
            return kinds[i].status;
    uint32_t number = json_count_or(code, 0);
    return number >= 400 && number <= 599 ? (int)number : 500;
}

static void note_error(struct reply *reply, struct str error)
{
    reply->finish = FINISH_ERROR;
    reply->error_status = status_of(error);
}

/* SGLang calls a response failed when it was aborted, or ran out of time. To draw it again would favour short ones. */
static bool was_stopped(struct str error)
{
    struct str said = json_unquoted(json_get(error, "message"));
    return said.len && (memmem(said.ptr, said.len, "bort", strlen("bort")) ||
                        memmem(said.ptr, said.len, "running timeout", strlen("running timeout")));
}

static void judge_response(struct reply *reply)
{
    struct str status = reply_get(reply, REPLY_FINISH), error = reply_get(reply, REPLY_ERROR);
    bool failed = json_string_is(status, "failed");
    if (json_string_is(status, "cancelled") || (failed && was_stopped(error))) {
        reply->finish = FINISH_ABORT;
        reply->at[REPLY_ERROR] = (struct json_span){0};
    } else if (failed || json_given(error)) {
        note_error(reply, error);
    } else if (json_string_is(reply_get(reply, REPLY_TYPE), "error")) {
        note_error(reply, reply_get(reply, REPLY_ROOT));
    } else if (json_string_is(status, "incomplete")) {
        reply->finish = FINISH_LENGTH;
    } else if (json_string_is(status, "completed")) {
        reply->finish = FINISH_STOP;
    }
    reply->closes_stream = reply->finish && reply->finish != FINISH_ERROR;
}

/* vLLM ends a message that was aborted with no reason. */
static void judge_message(struct reply *reply)
{
    struct str reason = reply_get(reply, REPLY_FINISH), type = reply_get(reply, REPLY_TYPE);
    bool ends = reply->is_frame ? json_string_is(type, "message_delta") : reply->at[REPLY_CHOICE].end != 0;
    if (json_given(reply_get(reply, REPLY_ERROR)))
        note_error(reply, reply_get(reply, REPLY_ERROR));
    else if (json_string_is(reason, "max_tokens") || json_string_is(reason, "model_context_window_exceeded"))
        reply->finish = FINISH_LENGTH;
    else if (json_given(reason))
        reply->finish = FINISH_STOP;
    else if (ends && reply->at[REPLY_USAGE].end)
        reply->finish = FINISH_ABORT;
    reply->closes_stream = json_string_is(type, "message_stop");
}

static uint64_t count_of(const struct reply *reply, enum reply_field field)
{
    return json_count_or(reply_get(reply, field), 0);
}

/* `uncounted` are the prompt's tokens that `input_tokens` leaves out. */
static void count(struct reply *reply, uint64_t uncounted)
{
    struct tally *tally = reply->tally;
    size_t quoted = MAX(reply_get(reply, REPLY_DELTA).len, reply_get(reply, REPLY_REASONING).len);
    reply->is_empty = quoted <= 2 && !reply->finish;
    if (!tally)
        return;
    if (quoted > 2)
        tally->by_text += reply->is_frame ? 1 : (quoted - 2 + BYTES_PER_TOKEN - 1) / BYTES_PER_TOKEN;
    tally->prompt_tokens = MAX(tally->prompt_tokens, count_of(reply, REPLY_PROMPT_TOKENS) + uncounted);
    tally->has_cached |= json_given(reply_get(reply, REPLY_CACHED_TOKENS));
    tally->cached_tokens = MAX(tally->cached_tokens, count_of(reply, REPLY_CACHED_TOKENS));
    /* A usage that counts no prompt has counted nothing, as in an old SGLang's responses. */
    if (reply->finish && tally->prompt_tokens && json_given(reply_get(reply, REPLY_COMPLETION_TOKENS))) {
        tally->has_usage = true;
        tally->by_usage = count_of(reply, REPLY_COMPLETION_TOKENS);
    }
}

static void on_response_found(void *arg, int tag, struct str text, struct json_span span)
{
    struct reply *reply = arg;
    reply->at[tag] = span;
    reply->text = text;
    if (tag != REPLY_ROOT)
        return;
    judge_response(reply);
    count(reply, 0);
}

static void on_message_found(void *arg, int tag, struct str text, struct json_span span)
{
    struct reply *reply = arg;
    reply->at[tag] = span;
    reply->text = text;
    if (tag != REPLY_ROOT)
        return;
    judge_message(reply);
    count(reply, count_of(reply, REPLY_CACHED_TOKENS) + count_of(reply, REPLY_CACHE_WRITES));
}

void reply_start_on(enum route route, struct reply *reply, struct tally *tally, bool is_frame)
{
    reply_start(reply, tally, is_frame);
    if (route == ROUTE_RESPONSES)
        json_scan_start(&reply->scanner, &response_roots[is_frame], on_response_found, reply);
    else if (route == ROUTE_MESSAGES)
        json_scan_start(&reply->scanner, &message_roots[is_frame], on_message_found, reply);
    reply->scanner.skims = true;
}

bool reply_read_on(enum route route, struct reply *reply, struct str text, struct tally *tally, bool is_frame)
{
    reply_start_on(route, reply, tally, is_frame);
    return reply_finish(reply, text);
}
