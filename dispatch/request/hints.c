#include "dispatch/request/hints.h"

#include <stdlib.h>
#include <strings.h>

#define MAX_NAME_BYTES 256
#define MAX_REPETITIONS 1024 /* A larger number is some other kind of id. */

/* Of the headers that name an episode, the earliest here counts. So a subagent's id comes before its parent's. */
#define HINT_HEADERS(X)                                \
    X(WAVE, "X-Tailgate-Wave")                         \
    X(GROUP, "X-Tailgate-Group")                       \
    X(PREDICTED, "X-Tailgate-Predicted-Tokens")        \
    X(EXACT, "X-Tailgate-Exact-Tokens")                \
    X(APPARENT_LIMIT, "X-Tailgate-Apparent-Limit")     \
    X(EVALUATION, "X-Tailgate-Evaluation")             \
    X(PRIORITY, "X-Tailgate-Priority")                 \
    X(VLLM_PRIORITY, "X-Vllm-Priority")                \
    X(DYNAMO_PRIORITY, "X-Dynamo-Request-Priority")    \
    X(DYNAMO_FINAL, "X-Dynamo-Session-Final")          \
    X(EPISODE, "X-Tailgate-Episode")                   \
    X(DYNAMO_SESSION, "X-Dynamo-Session-ID")           \
    X(CLAUDE_CODE_AGENT, "X-Claude-Code-Agent-Id")     \
    X(CLAUDE_CODE_SESSION, "X-Claude-Code-Session-Id") \
    X(CODEX_THREAD, "Thread-Id")                       \
    X(CODEX_SESSION, "Session-Id")                     \
    X(OLD_CODEX_SESSION, "Session_id")                 \
    X(SESSION, "X-Session-ID")                         \
    X(OPENCODE_SESSION, "X-Session-Affinity")          \
    X(SMG_KEY, "X-SMG-Routing-Key")

#define AS_CONSTANT(constant, name) HEADER_##constant,
#define AS_NAME(constant, name) {name, sizeof(name) - 1},
enum header { HINT_HEADERS(AS_CONSTANT) HEADER_COUNT };
static const struct str names[] = {HINT_HEADERS(AS_NAME)};

bool hints_check_name(struct str name)
{
    return name.len && name.len <= MAX_NAME_BYTES && utf8_valid(name) && !memchr(name.ptr, 0, name.len);
}

/* Returns whether the message has any of them. */
static bool find_headers(const struct http_message *message, struct str *values)
{
    bool any = false;
    struct str name, value;
    for (size_t cursor = 0; http_next_header(message, &cursor, &name, &value);) {
        int initial = name.ptr[0] | 0x20;
        for (int i = 0; (initial == 'x' || initial == 's' || initial == 't') && i < HEADER_COUNT; i++) {
            if (name.len == names[i].len && !values[i].ptr && strcasecmp(name.ptr, names[i].ptr) == 0) {
                values[i] = value;
                any = true;
            }
        }
    }
    return any;
}

static bool read_name(const struct str *values, enum header header, char **name, struct error *error)
{
    if (values[header].ptr && !hints_check_name(values[header]))
        return FAIL(error, "the header %s must be 1 to 256 bytes of UTF-8", names[header].ptr);
    *name = values[header].ptr ? str_dup(values[header]) : NULL;
    return true;
}

static bool read_tokens(const struct str *values, enum header header, uint32_t *tokens, struct error *error)
{
    double number = 0;
    if (values[header].ptr && !(str_to_double(values[header], &number) && number > 0 && number <= INT32_MAX))
        return FAIL(error, "the header %s must be a positive number of tokens", names[header].ptr);
    *tokens = values[header].ptr ? (uint32_t)MAX(number + 0.5, 1) : 0;
    return true;
}

static bool is_yes(struct str value)
{
    return str_is_nocase(value, "true") || str_is(value, "1");
}

static bool read_evaluation(struct str value, struct hints *hints, struct error *error)
{
    hints->evaluation = is_yes(value);
    return !value.ptr || hints->evaluation || str_is_nocase(value, "false") || str_is(value, "0") ||
           FAIL(error, "the header %s must be true or false", names[HEADER_EVALUATION].ptr);
}

static int64_t reversed(int64_t priority)
{
    return -MAX(priority, -INT64_MAX);
}

/* The engines pass over a header of theirs that is no number. */
static bool read_priority(const struct str *values, struct hints *hints, struct error *error)
{
    hints->has_priority = true;
    if (values[HEADER_PRIORITY].ptr)
        return str_to_i64(values[HEADER_PRIORITY], &hints->priority) ||
               FAIL(error, "the header %s must be a whole number; lower goes first", names[HEADER_PRIORITY].ptr);
    if (str_to_i64(values[HEADER_DYNAMO_PRIORITY], &hints->priority))
        hints->priority = reversed(hints->priority);
    else
        hints->has_priority = str_to_i64(values[HEADER_VLLM_PRIORITY], &hints->priority);
    return true;
}

/* SkyRL calls a trajectory ROW_REPETITION, where the row of the data set is the same in every epoch. */
static void group_by_session(struct str id, struct hints *hints)
{
    const char *last = id.len ? memrchr(id.ptr, '_', id.len) : NULL;
    if (hints->group || !last)
        return;
    struct str row = str_slice(id, 0, (size_t)(last - id.ptr));
    uint64_t repetition;
    hints->group_recurs = str_to_u64(str_slice(id, row.len + 1, id.len), &repetition) && repetition < MAX_REPETITIONS &&
                          hints_check_name(row);
    hints->group = hints->group_recurs ? str_dup(row) : NULL;
}

bool hints_read(struct hints *hints, const struct http_message *message, struct error *error)
{
    struct str values[HEADER_COUNT] = {0};
    if (!find_headers(message, values))
        return true;
    if (!read_name(values, HEADER_WAVE, &hints->wave, error) ||
        !read_name(values, HEADER_GROUP, &hints->group, error) ||
        !read_name(values, HEADER_EPISODE, &hints->episode, error) ||
        !read_tokens(values, HEADER_PREDICTED, &hints->predicted_tokens, error) ||
        !read_tokens(values, HEADER_EXACT, &hints->exact_tokens, error) ||
        !read_tokens(values, HEADER_APPARENT_LIMIT, &hints->apparent_limit, error) ||
        !read_evaluation(values[HEADER_EVALUATION], hints, error) || !read_priority(values, hints, error))
        return false;
    for (int header = HEADER_EPISODE; header < HEADER_COUNT && !hints->episode; header++)
        hints->episode = hints_check_name(values[header]) ? str_dup(values[header]) : NULL;
    hints->is_last_turn = is_yes(values[HEADER_DYNAMO_FINAL]);
    group_by_session(values[HEADER_SESSION], hints);
    return true;
}

void hints_free(struct hints *hints)
{
    free(hints->wave);
    free(hints->group);
    free(hints->episode);
}

void hints_read_body(struct hints *hints, const struct body *body)
{
    struct str id = body_get(body, BODY_SESSION);
    if (!hints->episode && hints_check_name(json_unquoted(id)))
        hints->episode = json_string_dup(id);
}

bool hints_check(const struct hints *hints, const struct policy *policy, struct error *error)
{
    if (policy->needs == HINT_PREDICTED_TOKENS && !hints->predicted_tokens)
        return FAIL(error, "the policy %s needs the header %s", policy->name, names[HEADER_PREDICTED].ptr);
    if (policy->needs == HINT_EXACT_TOKENS && !hints->exact_tokens && !hints->exact_list.ptr)
        return FAIL(error, "the policy %s needs the header %s", policy->name, names[HEADER_EXACT].ptr);
    return true;
}

int64_t hints_precedence(const struct hints *hints, const struct body *body, const struct fleet *fleet)
{
    const struct priority_sense *sense = &fleet->support[body->route].priorities;
    struct str nvext = body_get(body, BODY_NVEXT);
    int64_t priority;
    if (hints->has_priority)
        return hints->priority;
    if (nvext.ptr && json_to_i64(json_get(json_get(nvext, "agent_hints"), "priority"), &priority))
        return reversed(priority);
    if (sense->order == PRIORITY_UNKNOWN)
        return 0;
    if (!body->has_priority && sense->unset_goes_last)
        return INT64_MAX;
    priority = body->has_priority ? body->priority : sense->unset_value;
    return sense->order == PRIORITY_HIGHER_FIRST ? reversed(priority) : priority;
}
