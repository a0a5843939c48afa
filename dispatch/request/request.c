#include "dispatch/request/request.h"

#include "engines/generation.h"
#include "protocol/cut_rules.h"

#include <stdlib.h>

#define MAX_NAME_BYTES 256

bool request_check_name(struct str name)
{
    return name.len && name.len <= MAX_NAME_BYTES && utf8_valid(name) && !memchr(name.ptr, 0, name.len);
}

static bool read_name(const struct http_message *message, const char *header, char **name, struct error *error)
{
    struct str value = http_header(message, header);
    if (value.ptr && !request_check_name(value))
        return FAIL(error, "the header %s must be 1 to 256 bytes of UTF-8", header);
    *name = value.ptr ? str_dup(value) : NULL;
    return true;
}

static bool read_tokens(const struct http_message *message, const char *header, uint32_t *tokens, struct error *error)
{
    struct str value = http_header(message, header);
    double number = 0;
    if (value.ptr && !(str_to_double(value, &number) && number > 0 && number <= INT32_MAX))
        return FAIL(error, "the header %s must be a positive number of tokens", header);
    *tokens = value.ptr ? (uint32_t)MAX(number + 0.5, 1) : 0;
    return true;
}

bool request_read_hints(const struct http_message *message, struct hints *hints, struct error *error)
{
    return read_name(message, "X-Tailgate-Wave", &hints->wave, error) &&
           read_name(message, "X-Tailgate-Group", &hints->group, error) &&
           read_tokens(message, "X-Tailgate-Predicted-Tokens", &hints->predicted_tokens, error) &&
           read_tokens(message, "X-Tailgate-Exact-Tokens", &hints->exact_tokens, error) &&
           read_tokens(message, "X-Tailgate-Apparent-Limit", &hints->apparent_limit, error);
}

bool request_check_hints(const struct policy *policy, const struct hints *hints, struct error *error)
{
    if (policy->needs == HINT_PREDICTED_TOKENS && !hints->predicted_tokens)
        return FAIL(error, "the policy %s needs the header X-Tailgate-Predicted-Tokens", policy->name);
    if (policy->needs == HINT_EXACT_TOKENS && !hints->exact_tokens && !hints->exact_list.ptr)
        return FAIL(error, "the policy %s needs the header X-Tailgate-Exact-Tokens", policy->name);
    return true;
}

static bool can_split(const struct request *request, struct buf *why_not)
{
    const struct body *body = &request->body;
    const struct engine_kind *kind = request->daemon->fleet->support[body->route].kind;
    if (!body->batched && body->n == 1)
        return false;
    if (request->daemon->options.split)
        return body_can_split(body, kind ? &kind->generation->dialect : NULL, why_not);
    buf_add_text(why_not, "splitting is off");
    return false;
}

uint64_t request_split_bytes(const struct request *request)
{
    struct buf why_not = {0};
    uint64_t prompts = request->body.prompts, samples = prompts * request->body.n;
    bool splits = can_split(request, &why_not);
    buf_free(&why_not);
    return splits ? (samples - 1) * SAMPLE_BYTES + (prompts - 1) * GROUP_BYTES : 0;
}

static bool can_cut(const struct request *request, const struct prompt *prompt, struct buf *why_not)
{
    const struct body *body = &request->body;
    const struct route_support *support = &request->daemon->fleet->support[body->route];
    if (!request->daemon->options.cut)
        buf_add_text(why_not, "cutting is off");
    else if (support->uncuttable)
        buf_add_text(why_not, support->uncuttable);
    else if (support->default_limit_unknown && body->route == ROUTE_VLLM_GENERATE && body->max_tokens == NO_TOKEN_LIMIT)
        buf_add_text(why_not, UNKNOWN_DEFAULT_LIMIT);
    else
        return body_can_cut(body, prompt, &support->kind->generation->dialect, why_not);
    return false;
}

/* Only a whole reply that carries its ids unasked can be stopped at any moment, and then only by an id of ours. */
static bool can_abort(const struct request *request)
{
    const struct body *body = &request->body;
    if (body->streamed || (body->route == ROUTE_COMPLETIONS && !json_is_true(body_get(body, BODY_RETURN_IDS))))
        return false;
    /* SGLang drops the tokens of a retracted request that is aborted, if it has lost their experts. */
    return !json_is_true(body_get(body, BODY_RETURN_EXPERTS)) && !json_given(body_get(body, BODY_RID)) &&
           !request->has_client_id;
}

void request_submit(struct request *request, const struct hints *hints, uint32_t copies)
{
    struct daemon *daemon = request->daemon;
    const struct body *body = &request->body;
    struct buf why_not = {0};
    request->length_is_forced = hints->apparent_limit;
    request->has_client_id =
        json_given(body_get(body, BODY_REQUEST_ID)) || http_header(request->message, "x-request-id").ptr;
    request->split = copies ? false : can_split(request, &why_not);
    request->choices_per_prompt = copies ? copies : request->split ? body->n : 1;
    request->sample_count = request->live = request->choices_per_prompt * (request->split ? body->prompts : 1);
    request->samples = mem_zalloc(request->sample_count * sizeof *request->samples);
    daemon_new_id(daemon, request->id);
    list_append(&daemon->requests, &request->link);

    struct str value = body_get(body, body_prompt_field(body)), batch = json_elements(value);
    struct str exact_list = json_elements(hints->exact_list), exact;
    struct job_spec spec = {.wave = hints->wave,
                            .group = hints->group,
                            .group_recurs = hints->group_recurs,
                            .lane = body->route,
                            .width = request->split ? 1 : body->prompts * body->n,
                            .max_tokens = hints->apparent_limit ? hints->apparent_limit : body->max_tokens,
                            .predicted_tokens = hints->predicted_tokens,
                            .exact_tokens = hints->exact_tokens};
    struct prompt prompt = {0};
    uint64_t now = clock_now();
    for (uint32_t i = 0; i < request->sample_count; i++) {
        if (i % request->choices_per_prompt == 0) {
            if (body->batched)
                json_next(&batch, NULL, &value);
            prompt = prompt_read(value, &daemon->scratch);
            why_not.len = spec.width > 1 || (body->batched && !request->split) ? why_not.len : 0;
            spec.resumable = !why_not.len && can_cut(request, &prompt, &why_not);
            spec.abortable = spec.resumable && can_abort(request);
            spec.prompt = prompt.canonical;
            spec.prompt_tokens = prompt.tokens;
        }
        if (json_next(&exact_list, NULL, &exact))
            spec.exact_tokens = json_count_or(exact, 0);
        struct sample *sample = &request->samples[i];
        *sample = (struct sample){.request = request, .index = i, .prompt = value, .prompt_is_ids = prompt.is_ids};
        sample->whole_because = spec.resumable ? NULL : str_dup(buf_str(&why_not));

        sched_submit(daemon->sched, now, &sample->job, &spec);
    }
    buf_free(&why_not);
    daemon_poke(daemon);
}

struct sample *request_first_live(struct request *request)
{
    while (request->samples[request->ended_before].job.state == JOB_ENDED)
        request->ended_before++;
    return &request->samples[request->ended_before];
}

void request_release(struct request *request)
{
    for (uint32_t i = 0; i < request->sample_count; i++) {
        struct sample *sample = &request->samples[i];
        if (sample->job.state != JOB_ENDED)
            sample_cancel(sample);
        VEC_FOR_EACH (placement, &sample->placements)
            free((char *)placement->version);
        VEC_FREE(&sample->placements);
        free(sample->whole_because);
        free(sample->unjoined);
    }
    free(request->version);
    free(request->samples);
    request->samples = NULL;
    request->sample_count = 0;
}
