#include "protocol/reply.h"

#define BYTES_PER_TOKEN 4

/* clang-format off */
static const struct json_path logprobs[] = {
    {"content", REPLY_CONTENT_LOGPROBS, NULL}, {"tokens", REPLY_TOKENS, NULL},
    {"token_logprobs", REPLY_TOKEN_LOGPROBS, NULL}, {"top_logprobs", REPLY_TOP_LOGPROBS, NULL},
    {"text_offset", REPLY_TEXT_OFFSETS, NULL}, {0}};
static const struct json_path delta[] = {
    {"content", REPLY_DELTA, NULL}, {"reasoning", REPLY_REASONING, NULL}, {"reasoning_content", REPLY_REASONING, NULL},
    {"tool_calls", REPLY_TOOL_CALLS, NULL}, {0}};
static const struct json_path choice[] = {
    {"index", REPLY_INDEX, NULL}, {"text", REPLY_TEXT, NULL}, {"finish_reason", REPLY_FINISH, NULL},
    {"token_ids", REPLY_TOKEN_IDS, NULL}, {"logprobs", REPLY_LOGPROBS, logprobs}, {"delta", 0, delta},
    {"stop_reason", REPLY_STOP_REASON, NULL}, {"matched_stop", REPLY_STOP_REASON, NULL},
    {"response_token_ids", REPLY_TOKEN_IDS, NULL},
    {"message", REPLY_MESSAGE, delta}, {"prompt_token_ids", REPLY_PROMPT_IDS, NULL}, {"routed_experts", REPLY_EXPERTS, NULL},
    {"weight_versions", REPLY_VERSION_SPANS, NULL}, {"sampling_mask", REPLY_SAMPLING_MASK, NULL}, {0}};
static const struct json_path choices[] = {{JSON_EACH, REPLY_CHOICE, choice}, {0}};
static const struct json_path prompt_details[] = {{"cached_tokens", REPLY_CACHED_TOKENS, NULL}, {0}};
static const struct json_path completion_details[] = {{"reasoning_tokens", REPLY_DETAILED_REASONING_TOKENS, NULL}, {0}};
static const struct json_path usage[] = {
    {"prompt_tokens", REPLY_PROMPT_TOKENS, NULL}, {"completion_tokens", REPLY_COMPLETION_TOKENS, NULL},
    {"total_tokens", REPLY_TOTAL_TOKENS, NULL}, {"prompt_tokens_details", REPLY_CACHED_DETAILS, prompt_details},
    {"reasoning_tokens", REPLY_REASONING_TOKENS, NULL}, {"completion_tokens_details", 0, completion_details}, {0}};
static const struct json_path extension[] = {
    {"routed_experts", REPLY_EXPERTS, NULL}, {"weight_versions", REPLY_VERSION_SPANS, NULL},
    {"weight_version", REPLY_VERSION, NULL}, {"prefill_weight_versions", REPLY_PREFILL_VERSIONS, NULL}, {0}};
static const struct json_path finish_object[] = {
    {"length", REPLY_FINISH_LENGTH, NULL}, {"ignored_stop", REPLY_IGNORED_STOP, NULL}, {0}};
static const struct json_path meta[] = {
    {"id", REPLY_ID, NULL}, {"finish_reason", REPLY_FINISH, finish_object},
    {"prompt_tokens", REPLY_PROMPT_TOKENS, NULL}, {"completion_tokens", REPLY_COMPLETION_TOKENS, NULL},
    {"cached_tokens", REPLY_CACHED_TOKENS, NULL}, {"num_retractions", REPLY_RETRACTIONS, NULL},
    {"cached_tokens_details", REPLY_CACHED_DETAILS, NULL},
    {"e2e_latency", REPLY_LATENCY, NULL}, {"output_token_logprobs", REPLY_OUTPUT_LOGPROBS, NULL},
    {"output_top_logprobs", REPLY_OUTPUT_TOP_LOGPROBS, NULL},
    {"output_token_ids_logprobs", REPLY_OUTPUT_IDS_LOGPROBS, NULL},
    {"output_token_logprobs_length", REPLY_LOGPROBS_LENGTH, NULL},
    {"input_token_logprobs", REPLY_INPUT_LOGPROBS, NULL}, {"input_top_logprobs", REPLY_INPUT_TOP_LOGPROBS, NULL},
    {"input_token_ids_logprobs", REPLY_INPUT_IDS_LOGPROBS, NULL}, {"routed_experts", REPLY_EXPERTS, NULL},
    {"weight_versions", REPLY_VERSION_SPANS, NULL}, {"weight_version", REPLY_VERSION, NULL},
    {"prefill_weight_versions", REPLY_PREFILL_VERSIONS, NULL}, {"reasoning_tokens", REPLY_REASONING_TOKENS, NULL}, {0}};
static const struct json_path nvext[] = {
    {"completion_token_ids", REPLY_NVEXT_IDS, NULL}, {"worker_id", REPLY_WORKER, NULL}, {0}};
static const struct json_path batch_item[] = {{"meta_info", REPLY_META, meta}, {0}};
static const struct json_path members[] = {
    {"choices", REPLY_CHOICES, choices}, {"usage", REPLY_USAGE, usage}, {"id", REPLY_ID, NULL},
    {"request_id", REPLY_ID, NULL}, {"created", REPLY_CREATED, NULL}, {"error", REPLY_ERROR, NULL},
    {"text", REPLY_TEXT, NULL}, {"output_ids", REPLY_OUTPUT_IDS, NULL}, {"meta_info", REPLY_META, meta},
    {"prompt_token_ids", REPLY_PROMPT_IDS, NULL}, {"index", REPLY_INDEX, NULL}, {"metadata", 0, extension},
    {"sglext", 0, extension}, {"system_fingerprint", REPLY_FINGERPRINT, NULL}, {"nvext", REPLY_NVEXT, nvext},
    {JSON_EACH, 0, batch_item}, {0}};
static const struct json_path root = {"", REPLY_ROOT, members};
/* clang-format on */

const char *finish_name(enum finish finish)
{
    static const char *const names[] = {"unknown", "stop", "length", "abort", "error", "cancelled"};
    return names[finish];
}

static enum finish read_finish(struct str value)
{
    if (json_type_of(value) == JSON_OBJECT)
        value = json_get(value, "type");
    if (!json_given(value))
        return FINISH_NONE;
    for (enum finish finish = FINISH_LENGTH; finish <= FINISH_ERROR; finish++)
        if (json_string_is(value, finish_name(finish)))
            return finish;
    return FINISH_STOP; /* With a tool call or a repetition too, the sample has ended by itself. */
}

static void count_meta(struct reply *reply, struct str text, struct json_span span)
{
    struct tally *tally = reply->tally;
    if (reply->at[REPLY_COMPLETION_TOKENS].start < span.start)
        return;
    uint32_t tokens = json_count_or(json_at(text, reply->at[REPLY_COMPLETION_TOKENS]), 0);
    bool finished = json_given(json_at(text, reply->at[REPLY_FINISH]));
    tally->has_meta = true;
    tally->by_finished_meta += finished ? tokens : 0;
    tally->by_unfinished_meta = finished ? 0 : tokens;
}

static void count(struct reply *reply, enum reply_field field, struct str text, struct json_span span)
{
    struct tally *tally = reply->tally;
    struct str value = json_at(text, span);
    if (field == REPLY_PROMPT_TOKENS) {
        tally->prompt_tokens = json_count_or(value, 0);
    } else if (field == REPLY_CACHED_TOKENS && json_given(value)) {
        tally->has_cached = true;
        tally->cached_tokens = json_count_or(value, 0);
    } else if (field == REPLY_USAGE && reply->at[REPLY_COMPLETION_TOKENS].start > span.start) {
        tally->has_usage = true;
        tally->by_usage = json_count_or(json_at(text, reply->at[REPLY_COMPLETION_TOKENS]), 0);
    } else if (field == REPLY_META) {
        count_meta(reply, text, span);
    } else if ((field == REPLY_TOKEN_IDS || field == REPLY_NVEXT_IDS) && json_type_of(value) == JSON_ARRAY) {
        tally->has_ids = true;
        tally->by_ids += span.count;
    } else if ((field == REPLY_TEXT || field == REPLY_DELTA || field == REPLY_REASONING) &&
               json_type_of(value) == JSON_STRING && value.len > 2) {
        tally->by_text += reply->is_frame ? 1 : (value.len - 2 + BYTES_PER_TOKEN - 1) / BYTES_PER_TOKEN;
    }
}

static void on_found(void *arg, int tag, struct str text, struct json_span span)
{
    struct reply *reply = arg;
    reply->at[tag] = span;
    if (tag == REPLY_FINISH || (tag == REPLY_ERROR && json_given(json_at(text, span)))) {
        enum finish finish = tag == REPLY_ERROR ? FINISH_ERROR : read_finish(json_at(text, span));
        reply->finish = MAX(reply->finish, finish);
    }
    if (reply->tally)
        count(reply, (enum reply_field)tag, text, span);
}

uint64_t tally_output_tokens(const struct tally *tally)
{
    if (tally->has_usage)
        return tally->by_usage;
    if (tally->has_meta)
        return tally->by_finished_meta + tally->by_unfinished_meta;
    return tally->has_ids ? tally->by_ids : tally->by_text;
}

bool tally_is_estimate(const struct tally *tally)
{
    return !tally->has_usage && !tally->has_meta && !tally->has_ids && tally->by_text;
}

void reply_start(struct reply *reply, struct tally *tally, bool is_frame)
{
    *reply = (struct reply){.tally = tally, .is_frame = is_frame};
    json_scan_start(&reply->scanner, &root, on_found, reply);
    reply->scanner.skims = true;
}

void reply_scan(struct reply *reply, struct str so_far)
{
    json_scan(&reply->scanner, so_far, false);
}

bool reply_finish(struct reply *reply, struct str text)
{
    reply->text = text;
    if (!json_scan(&reply->scanner, text, true)) {
        memset(reply->at, 0, sizeof reply->at);
        reply->finish = FINISH_NONE;
        return false;
    }
    if (reply->tally)
        reply->tally->finish = MAX(reply->tally->finish, reply->finish);
    return true;
}

bool reply_read(struct reply *reply, struct str text, struct tally *tally, bool is_frame)
{
    reply_start(reply, tally, is_frame);
    return reply_finish(reply, text);
}

struct str reply_version(const struct reply *reply)
{
    if (reply->at[REPLY_VERSION].end)
        return reply_get(reply, REPLY_VERSION);
    return json_get(json_last(reply_get(reply, REPLY_VERSION_SPANS)), "version");
}

int reply_error_status(const struct reply *reply)
{
    struct str error = reply_get(reply, REPLY_ERROR);
    if (reply->error_status)
        return reply->error_status;
    if (json_given(error))
        return (int)MIN(json_count_or(json_get(error, "code"), 500), 599);
    return reply->finish == FINISH_ABORT
               ? (int)MIN(json_count_or(json_get(reply_get(reply, REPLY_FINISH), "status_code"), 0), 599)
               : 0;
}
