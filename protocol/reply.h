/*
 * An engine's reply, or one frame of its stream, in any dialect: where its fields lie, and how many tokens it holds.
 * The dialects' keys do not clash, so one scan serves them all.
 */
#pragma once

#include "base/json/json.h"

enum reply_field {
    REPLY_NONE,
    REPLY_ROOT,
    REPLY_CHOICES,
    REPLY_CHOICE, /* Of several choices, this and the fields inside it describe the last. */
    REPLY_META,   /* This is SGLang's meta_info. */
    REPLY_LOGPROBS,
    REPLY_USAGE,
    REPLY_ERROR,
    REPLY_NVEXT, /* Only Dynamo has this. */

    REPLY_ID,
    REPLY_CREATED,
    REPLY_INDEX,
    REPLY_TEXT,
    REPLY_MESSAGE,
    REPLY_DELTA, /* This is a chat's message, or a part of it. */
    REPLY_REASONING,
    REPLY_TOOL_CALLS,
    REPLY_CALL_ID, /* This names a tool call, on an agent's route. */
    REPLY_TYPE,    /* This says what a message or an event is, on those routes. */
    REPLY_FINISH,
    REPLY_STOP_REASON, /* This names the token or the string at which it stopped. */
    REPLY_FINISH_LENGTH,
    REPLY_IGNORED_STOP, /* It says where SGLang first ran over an end token, under ignore_eos. */
    REPLY_TOKEN_IDS,
    REPLY_OUTPUT_IDS,
    REPLY_NVEXT_IDS,
    REPLY_PROMPT_IDS,
    REPLY_SAMPLING_MASK,
    REPLY_CONTENT_LOGPROBS,
    REPLY_TOKENS,
    REPLY_TOKEN_LOGPROBS,
    REPLY_TOP_LOGPROBS,
    REPLY_TEXT_OFFSETS,
    REPLY_OUTPUT_LOGPROBS,
    REPLY_OUTPUT_TOP_LOGPROBS,
    REPLY_OUTPUT_IDS_LOGPROBS,
    REPLY_LOGPROBS_LENGTH,
    REPLY_INPUT_LOGPROBS,
    REPLY_INPUT_TOP_LOGPROBS,
    REPLY_INPUT_IDS_LOGPROBS,
    REPLY_EXPERTS,
    REPLY_VERSION,
    REPLY_VERSION_SPANS,
    REPLY_PREFILL_VERSIONS,
    REPLY_PROMPT_TOKENS,
    REPLY_COMPLETION_TOKENS,
    REPLY_TOTAL_TOKENS,
    REPLY_CACHED_TOKENS,
    REPLY_CACHE_WRITES,
    REPLY_CACHED_DETAILS, /* This is `cached_tokens_details` or `prompt_tokens_details`. */
    REPLY_REASONING_TOKENS,
    REPLY_DETAILED_REASONING_TOKENS,
    REPLY_RETRACTIONS,
    REPLY_LATENCY,
    REPLY_FINGERPRINT,
    REPLY_WORKER,
    REPLY_FIELDS,
};

/* A reply whose choices finish differently counts as the last of those here. FINISH_CANCELLED means the client left. */
enum finish { FINISH_NONE, FINISH_STOP, FINISH_LENGTH, FINISH_ABORT, FINISH_ERROR, FINISH_CANCELLED, FINISH_KINDS };

const char *finish_name(enum finish finish);

/* Adds up the messages of one engine call. It begins as zeros. */
struct tally {
    enum finish finish;
    uint64_t prompt_tokens, cached_tokens;
    uint64_t by_usage, by_finished_meta, by_unfinished_meta, by_ids, by_text;
    bool has_usage, has_meta, has_ids, has_cached;
};

/* Counts the output tokens by the best evidence that the messages held. */
uint64_t tally_output_tokens(const struct tally *tally);
bool tally_is_estimate(const struct tally *tally);

struct reply {
    struct json_scanner scanner;
    struct json_span at[REPLY_FIELDS];
    struct tally *tally;
    bool is_frame;
    bool is_empty;      /* It is an event of an agent's route that shows no progress. */
    bool closes_stream; /* It is the event that stands for [DONE] on such a route. */
    int error_status;   /* On such a route, its error stands for this HTTP status. */
    enum finish finish; /* It covers only this message. */
    struct str text;    /* reply_finish() sets it. It is borrowed. */
};

/* `tally` may be NULL. The struct must not move until reply_finish(). */
void reply_start(struct reply *reply, struct tally *tally, bool is_frame);
void reply_scan(struct reply *reply, struct str so_far);

/* Returns false if the text is not JSON; the reply then has no fields. */
bool reply_finish(struct reply *reply, struct str text);

/* Starts, scans and finishes a message that is whole. */
bool reply_read(struct reply *reply, struct str text, struct tally *tally, bool is_frame);

static inline struct str reply_get(const struct reply *reply, enum reply_field field)
{
    return json_at(reply->text, reply->at[field]);
}

/* Whichever of the dialects' fields holds the output's ids. */
static inline enum reply_field reply_ids_field(const struct reply *reply)
{
    return reply->at[REPLY_OUTPUT_IDS].end  ? REPLY_OUTPUT_IDS
           : reply->at[REPLY_NVEXT_IDS].end ? REPLY_NVEXT_IDS
                                            : REPLY_TOKEN_IDS;
}

/* The JSON string with which the engine labelled the weights of the last token; absent if it did not. */
struct str reply_version(const struct reply *reply);

/* The HTTP status that an error inside a stream stands for; 0 if the frame is no error. */
int reply_error_status(const struct reply *reply);
