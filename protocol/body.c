#include "protocol/body.h"

#include "protocol/cut_rules.h"

#define BYTES_PER_TOKEN 4
#define MAX_SEQUENCES (1U << 20)
#define OTHER_MEMBER BODY_FIELDS

/* clang-format off */
static const struct json_path vllm_params[] = {
    {"max_tokens", BODY_MAX_TOKENS, NULL}, {"min_tokens", BODY_MIN_TOKENS, NULL}, {"n", BODY_N, NULL},
    {"seed", BODY_SEED, NULL}, {"skip_special_tokens", BODY_SKIP_SPECIAL, NULL},
    {"stop", BODY_STOP, NULL}, {"include_stop_str_in_output", BODY_KEEP_STOP, NULL},
    {"routed_experts_prompt_start", BODY_EXPERTS_PROMPT_START, NULL}, {JSON_OTHERS, OTHER_MEMBER, NULL}, {0}};
static const struct json_path vllm_generate[] = {
    {"token_ids", BODY_PROMPT, NULL}, {"sampling_params", BODY_PARAMS, vllm_params}, {"model", BODY_MODEL, NULL},
    {"content_parts", BODY_OTHER_INPUT, NULL}, {"stream", BODY_STREAM, NULL}, {"request_id", BODY_REQUEST_ID, NULL},
    {"priority", BODY_PRIORITY, NULL}, {JSON_OTHERS, OTHER_MEMBER, NULL}, {0}};

static const struct json_path sglang_params[] = {
    {"max_new_tokens", BODY_MAX_TOKENS, NULL}, {"min_new_tokens", BODY_MIN_TOKENS, NULL}, {"n", BODY_N, NULL},
    {"sampling_seed", BODY_SEED, NULL}, {"skip_special_tokens", BODY_SKIP_SPECIAL, NULL},
    {"stop", BODY_STOP, NULL}, {"no_stop_trim", BODY_KEEP_STOP, NULL}, {JSON_OTHERS, OTHER_MEMBER, NULL}, {0}};
static const struct json_path sglang_generate[] = {
    {"input_ids", BODY_PROMPT, NULL}, {"text", BODY_TEXT, NULL}, {"input_embeds", BODY_OTHER_INPUT, NULL},
    {"sampling_params", BODY_PARAMS, sglang_params}, {"stream", BODY_STREAM, NULL}, {"rid", BODY_RID, NULL},
    {"routed_dp_rank", BODY_RANK, NULL}, {"return_routed_experts", BODY_RETURN_EXPERTS, NULL},
    {"routed_experts_start_len", BODY_EXPERTS_START, NULL}, {"priority", BODY_PRIORITY, NULL},
    {"session_id", BODY_SESSION, NULL}, {"return_prompt_token_ids", BODY_RETURN_IDS, NULL},
    {JSON_OTHERS, OTHER_MEMBER, NULL}, {0}};

static const struct json_path completions[] = {
    {"prompt", BODY_PROMPT, NULL}, {"model", BODY_MODEL, NULL}, {"max_tokens", BODY_MAX_TOKENS, NULL},
    {"n", BODY_N, NULL}, {"stream", BODY_STREAM, NULL}, {"logprobs", BODY_LOGPROBS, NULL},
    {"return_token_ids", BODY_RETURN_IDS, NULL}, {"min_tokens", BODY_MIN_TOKENS, NULL}, {"seed", BODY_SEED, NULL},
    {"prompt_embeds", BODY_OTHER_INPUT, NULL}, {"rid", BODY_RID, NULL}, {"request_id", BODY_REQUEST_ID, NULL},
    {"routed_dp_rank", BODY_RANK, NULL}, {"skip_special_tokens", BODY_SKIP_SPECIAL, NULL},
    {"no_stop_trim", BODY_KEEP_STOP, NULL}, {"include_stop_str_in_output", BODY_KEEP_STOP, NULL},
    {"return_routed_experts", BODY_RETURN_EXPERTS, NULL}, {"routed_experts_start_len", BODY_EXPERTS_START, NULL},
    {"routed_experts_prompt_start", BODY_EXPERTS_PROMPT_START, NULL}, {"nvext", BODY_NVEXT, NULL},
    {"priority", BODY_PRIORITY, NULL}, {"session_id", BODY_SESSION, NULL}, {"stop", BODY_STOP, NULL},
    {JSON_OTHERS, OTHER_MEMBER, NULL}, {0}};

static const struct json_path chat[] = {
    {"messages", BODY_PROMPT, NULL}, {"model", BODY_MODEL, NULL}, {"max_completion_tokens", BODY_MAX_TOKENS, NULL},
    {"max_tokens", BODY_MAX_TOKENS_ALIAS, NULL}, {"n", BODY_N, NULL}, {"stream", BODY_STREAM, NULL},
    {"seed", BODY_SEED, NULL}, {"rid", BODY_RID, NULL}, {"request_id", BODY_REQUEST_ID, NULL},
    {"routed_dp_rank", BODY_RANK, NULL}, {"nvext", BODY_NVEXT, NULL}, {"priority", BODY_PRIORITY, NULL},
    {"session_id", BODY_SESSION, NULL}, {"tools", BODY_TOOLS, NULL}, {"return_token_ids", BODY_RETURN_IDS, NULL},
    {"min_tokens", BODY_MIN_TOKENS, NULL}, {"stop", BODY_STOP, NULL}, {"skip_special_tokens", BODY_SKIP_SPECIAL, NULL},
    {"no_stop_trim", BODY_KEEP_STOP, NULL}, {"include_stop_str_in_output", BODY_KEEP_STOP, NULL},
    {"return_routed_experts", BODY_RETURN_EXPERTS, NULL}, {"routed_experts_start_len", BODY_EXPERTS_START, NULL},
    {"routed_experts_prompt_start", BODY_EXPERTS_PROMPT_START, NULL}, {"input_ids", BODY_CHAT_IDS, NULL},
    {"kv_transfer_params", BODY_KV_TRANSFER, NULL}, {JSON_OTHERS, OTHER_MEMBER, NULL}, {0}};

/* SkyRL's route never streams, and answers with one choice whatever `n` is. */
static const struct json_path skyrl_params[] = {{"max_tokens", BODY_MAX_TOKENS, NULL}, {"seed", BODY_SEED, NULL}, {0}};
static const struct json_path skyrl_generate[] = {
    {"token_ids", BODY_PROMPT, NULL}, {"sampling_params", BODY_PARAMS, skyrl_params}, {"model", BODY_MODEL, NULL},
    {"priority", BODY_PRIORITY, NULL}, {0}};

static const struct json_path responses[] = {
    {"input", BODY_PROMPT, NULL}, {"instructions", BODY_PREAMBLE, NULL}, {"tools", BODY_TOOLS, NULL},
    {"model", BODY_MODEL, NULL}, {"max_output_tokens", BODY_MAX_TOKENS, NULL}, {"stream", BODY_STREAM, NULL},
    {"previous_response_id", BODY_PREVIOUS, NULL}, {"store", BODY_STORE, NULL}, {"background", BODY_BACKGROUND, NULL},
    {"seed", BODY_SEED, NULL}, {"request_id", BODY_REQUEST_ID, NULL}, {"priority", BODY_PRIORITY, NULL},
    {"session_id", BODY_SESSION, NULL}, {0}};

static const struct json_path messages[] = {
    {"messages", BODY_PROMPT, NULL}, {"system", BODY_PREAMBLE, NULL}, {"tools", BODY_TOOLS, NULL},
    {"model", BODY_MODEL, NULL}, {"max_tokens", BODY_MAX_TOKENS, NULL}, {"stream", BODY_STREAM, NULL},
    {"priority", BODY_PRIORITY, NULL}, {0}};

static const struct json_path pooling[] = {{"model", BODY_MODEL, NULL}, {"priority", BODY_PRIORITY, NULL}, {0}};
/* clang-format on */

#define ACCEPT(type) (1U << (type))

static const struct {
    struct json_path root;
    const struct json_path *params; /* It is NULL where the sampling fields are members of the root. */
    unsigned prompt_types;
    const char *prompt_must_be;
} routes[LANE_COUNT] = {
    [ROUTE_VLLM_GENERATE] = {{"", BODY_ROOT, vllm_generate}, vllm_params, ACCEPT(JSON_ARRAY), "an array of token ids"},
    [ROUTE_SGLANG_GENERATE] = {{"", BODY_ROOT, sglang_generate},
                               sglang_params,
                               ACCEPT(JSON_ARRAY),
                               "an array of token ids"},
    [ROUTE_COMPLETIONS] = {{"", BODY_ROOT, completions},
                           NULL,
                           ACCEPT(JSON_ARRAY) | ACCEPT(JSON_STRING) | ACCEPT(JSON_OBJECT),
                           "a string or an array"},
    [ROUTE_CHAT] = {{"", BODY_ROOT, chat}, NULL, ACCEPT(JSON_ARRAY), "an array of messages"},
    [ROUTE_SKYRL_GENERATE] = {{"", BODY_ROOT, skyrl_generate},
                              skyrl_params,
                              ACCEPT(JSON_ARRAY),
                              "an array of token ids"},
    [ROUTE_RESPONSES] = {{"", BODY_ROOT, responses},
                         NULL,
                         ACCEPT(JSON_ARRAY) | ACCEPT(JSON_STRING),
                         "a string or an array"},
    [ROUTE_MESSAGES] = {{"", BODY_ROOT, messages}, NULL, ACCEPT(JSON_ARRAY), "an array of messages"},
    [ROUTE_POOLING] = {.root = {"", BODY_ROOT, pooling}},
    [ROUTE_VLLM_POOLING] = {.root = {"", BODY_ROOT, pooling}},
    [ROUTE_SGLANG_POOLING] = {.root = {"", BODY_ROOT, pooling}},
};

const char *body_key(enum route route, enum body_field field)
{
    const struct json_path *path =
        field >= BODY_N && routes[route].params ? routes[route].params : routes[route].root.inner;
    while (path->key && path->tag != (int)field)
        path++;
    return path->key;
}

static void on_found(void *arg, int tag, struct str text, struct json_span span)
{
    struct body *body = arg;
    if (tag == OTHER_MEMBER) {
        cut_rules_note(&body->cut_rules, body->route, text, span);
        return;
    }
    body->at[tag] = span;
    for (int inner = BODY_N; tag == BODY_PARAMS && inner < BODY_FIELDS; inner++)
        if (body->at[inner].start < span.start) /* It was found in an earlier member with the same key. */
            body->at[inner] = (struct json_span){0};
}

void body_start(struct body *body, enum route route)
{
    *body = (struct body){.route = route};
    json_scan_start(&body->scanner, &routes[route].root, on_found, body);
}

void body_scan(struct body *body, struct str so_far)
{
    json_scan(&body->scanner, so_far, false);
}

static bool must_be(const struct body *body, enum body_field field, const char *what, struct error *error)
{
    bool nested = field >= BODY_N && routes[body->route].params;
    return FAIL(error, "the field %s%s must be %s", nested ? "sampling_params." : "", body_key(body->route, field),
                what);
}

static bool check_type(const struct body *body, enum body_field field, unsigned types, const char *what,
                       struct error *error)
{
    struct str value = body_get(body, field);
    return !json_given(value) || types & ACCEPT(json_type_of(value)) || must_be(body, field, what, error);
}

static bool read_prompt(struct body *body, struct error *error)
{
    if (!check_type(body, BODY_PROMPT, routes[body->route].prompt_types, routes[body->route].prompt_must_be, error) ||
        !check_type(body, BODY_TEXT, ACCEPT(JSON_STRING) | ACCEPT(JSON_ARRAY), "a string or an array", error))
        return false;
    enum body_field field = body_prompt_field(body);
    struct str prompt = body_get(body, field), inside = json_elements(prompt);
    if (!json_given(prompt) && !json_given(body_get(body, BODY_OTHER_INPUT)) && body->route != ROUTE_RESPONSES)
        return FAIL(error, "the field %s%s is missing", body_key(body->route, BODY_PROMPT),
                    body->route == ROUTE_SGLANG_GENERATE ? " or text" : "");
    bool takes_batches = body->route == ROUTE_SGLANG_GENERATE || body->route == ROUTE_COMPLETIONS;
    body->batched = takes_batches && (json_type_of(inside) == JSON_ARRAY || json_type_of(inside) == JSON_STRING);
    body->prompts = body->batched ? (uint32_t)MIN(body->at[field].count, MAX_SEQUENCES + 1) : 1;
    return true;
}

static bool read_counts(struct body *body, struct error *error)
{
    enum body_field limit = json_given(body_get(body, BODY_MAX_TOKENS)) ? BODY_MAX_TOKENS : BODY_MAX_TOKENS_ALIAS;
    int64_t max_tokens = -1, n = 1; /* llama-server reads a negative limit as none; the others refuse it. */
    if (json_given(body_get(body, limit)) && !json_to_i64(body_get(body, limit), &max_tokens))
        return must_be(body, limit, "a whole number", error);
    if (json_given(body_get(body, BODY_N)) && !(json_to_i64(body_get(body, BODY_N), &n) && n >= 1))
        return must_be(body, BODY_N, "a whole number, at least 1", error);
    if (n > MAX_SEQUENCES || n * body->prompts > MAX_SEQUENCES)
        return FAIL(error, "the field n times the number of prompts must be at most %u", MAX_SEQUENCES);
    body->max_tokens = max_tokens < 0 ? NO_TOKEN_LIMIT : (uint32_t)MIN(max_tokens, INT32_MAX);
    body->n = (uint32_t)n;
    return true;
}

/* The engines also take a number in quotes. */
static bool read_priority(struct body *body, struct error *error)
{
    struct str value = body_get(body, BODY_PRIORITY);
    body->has_priority = json_given(value);
    return !body->has_priority ||
           str_to_i64(json_type_of(value) == JSON_STRING ? json_unquoted(value) : value, &body->priority) ||
           json_to_i64(value, &body->priority) || must_be(body, BODY_PRIORITY, "a whole number", error);
}

bool body_finish(struct body *body, struct str text, struct error *error)
{
    body->text = text;
    if (!json_scan(&body->scanner, text, true)) {
        json_explain(&body->scanner, error);
        return false;
    }
    if (json_type_of(body_get(body, BODY_ROOT)) != JSON_OBJECT)
        return FAIL(error, "the body must be a JSON object, and the value at byte offset %zu is not",
                    body->at[BODY_ROOT].start);
    if (!routes[body->route].params)
        body->at[BODY_PARAMS] = body->at[BODY_ROOT];
    if (route_is_pooling(body->route)) { /* Its inputs have many forms, so the whole body stands for the prompt. */
        body->at[BODY_PROMPT] = body->at[BODY_ROOT];
        body->prompts = body->n = body->max_tokens = 1;
        return read_priority(body, error);
    }
    body->background = json_is_true(body_get(body, BODY_BACKGROUND));
    unsigned params_types = ACCEPT(JSON_OBJECT) | (body->route == ROUTE_SGLANG_GENERATE ? ACCEPT(JSON_ARRAY) : 0);
    body->streamed = json_is_true(body_get(body, BODY_STREAM));
    return check_type(body, BODY_PARAMS, params_types, "an object", error) &&
           check_type(body, BODY_BACKGROUND, ACCEPT(JSON_BOOL), "true or false", error) &&
           check_type(body, BODY_STREAM, ACCEPT(JSON_BOOL), "true or false", error) && read_prompt(body, error) &&
           read_counts(body, error) && read_priority(body, error);
}

static uint32_t tokens_in(size_t bytes)
{
    return (uint32_t)MIN((bytes + BYTES_PER_TOKEN - 1) / BYTES_PER_TOKEN, INT32_MAX);
}

struct prompt prompt_read(const struct body *body, struct str value, struct buf *scratch)
{
    struct str inside = json_elements(value), preamble = body_get(body, BODY_PREAMBLE);
    /* Ids are written without spaces, and with a comma after each, so that "1,2," begins "1,2,3," and not "1,23,". */
    if (json_type_of(inside) == JSON_NUMBER && !route_is_agents(body->route)) {
        scratch->len = 0;
        char *out = buf_reserve(scratch, inside.len + 1);
        struct json_squeezed ids = json_squeeze(inside, out);
        out[ids.length] = ',';
        return (struct prompt){{out, ids.length + 1}, (uint32_t)MIN(ids.commas + 1, INT32_MAX), true};
    }
    if (!inside.ptr)
        inside = json_type_of(value) >= JSON_STRING ? str_slice(value, 1, value.len - 1) : STR("");
    if (json_given(preamble)) {
        scratch->len = 0;
        buf_add_str(scratch, preamble);
        buf_add_str(scratch, inside);
        inside = buf_str(scratch);
    }
    return (struct prompt){inside, tokens_in(inside.len + body_get(body, BODY_TOOLS).len), false};
}
