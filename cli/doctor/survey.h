/* Asks every engine, all at once, for the pages that say how it was started. None of the calls changes it. */
#pragma once

#include "cli/config.h"
#include "engines/engine_url.h"
#include "net/http_client.h"

enum page_name {
    PAGE_MODELS,
    PAGE_MODEL_INFO,
    PAGE_PROPS,
    PAGE_VERSION,
    PAGE_HEALTH,
    PAGE_READY,
    PAGE_METRICS,
    PAGE_PAUSED,
    PAGE_SLEEPING,
    PAGE_WEIGHT_INFO,
    PAGE_RENDER,
    PAGE_LOADS,
    PAGE_SGLANG_INFO,
    PAGE_ABORT,
    PAGE_VLLM_INFO,
    PAGE_GUARDED,
    PAGE_GUARDED_CALL,
    PAGE_COUNT,
};

enum surveyed_kind { SURVEYED_UNKNOWN, SURVEYED_VLLM, SURVEYED_SGLANG, SURVEYED_LLAMA, SURVEYED_OTHER };

struct page {
    int status; /* 0 if it was not asked for, or did not come */
    struct buf body;
    struct str json; /* absent unless the status is 200 */
};

struct survey {
    struct engine_url url;
    char *name;
    enum surveyed_kind kind;
    struct page pages[PAGE_COUNT];

    /* The survey stops at the first page that gets no reply. */
    enum page_name at;
    enum http_outcome outcome;
    char *problem;

    struct survey_run *run;
    struct http_origin *origin;
};

const char *page_target(enum page_name name);

/* The kind of a vLLM or an SGLang, whose releases tailgate tells apart; NULL for any other engine. */
static inline const struct engine_kind *survey_project_kind(const struct survey *survey)
{
    return survey->kind == SURVEYED_VLLM ? &kind_vllm : survey->kind == SURVEYED_SGLANG ? &kind_sglang : NULL;
}

/* The page that came from this target, or NULL. */
const struct page *survey_page(const struct survey *survey, const char *target);

/* Blocks. Returns one for each entry of `urls`, for surveys_free(). */
struct survey *surveys_run(const char *urls, const struct fleet_options *options, size_t *count);
void surveys_free(struct survey *surveys, size_t count);
