#include "cli/doctor/survey.h"

#include "base/json/json.h"
#include "engines/capabilities.h"
#include "engines/sglang/keys.h"

#include <stdlib.h>

#define AT_ONCE 128 /* which even a limit of 256 descriptors allows */
#define MAX_PAGE_BYTES (64 * MIB)

enum {
    UNKNOWN = 1 << SURVEYED_UNKNOWN,
    VLLM = 1 << SURVEYED_VLLM,
    SGLANG = 1 << SURVEYED_SGLANG,
    LLAMA = 1 << SURVEYED_LLAMA,
    OTHER = 1 << SURVEYED_OTHER,
};

static const struct {
    const char *target;
    unsigned kinds;
    enum surveyed_kind shows;
    const char *sign; /* a member that gives away the kind `shows` */
    const char *body;
} pages[PAGE_COUNT] = {
    [PAGE_MODELS] = {.target = "/v1/models", .kinds = UNKNOWN | VLLM | SGLANG | LLAMA | OTHER},
    [PAGE_MODEL_INFO] = {"/model_info", UNKNOWN | SGLANG, .sign = "model_path", .shows = SURVEYED_SGLANG},
    [PAGE_PROPS] = {"/props", UNKNOWN | LLAMA, .sign = "default_generation_settings", .shows = SURVEYED_LLAMA},
    [PAGE_VERSION] = {"/version", UNKNOWN | VLLM, .sign = "version", .shows = SURVEYED_VLLM},
    /* SGLang's generates a token, and marks the engine unhealthy if that is slow. */
    [PAGE_HEALTH] = {.target = "/health", .kinds = UNKNOWN | VLLM | LLAMA | OTHER},
    [PAGE_READY] = {.target = "/ready", .kinds = SGLANG},
    [PAGE_METRICS] = {.target = "/metrics", .kinds = VLLM | SGLANG | LLAMA},
    [PAGE_PAUSED] = {.target = "/is_paused", .kinds = VLLM},
    [PAGE_SLEEPING] = {.target = "/is_sleeping", .kinds = VLLM},
    [PAGE_WEIGHT_INFO] = {.target = "/weight_info", .kinds = VLLM},
    /* It only parses the request, and the same flag enables it as /inference/v1/generate. */
    [PAGE_RENDER] = {"/v1/completions/render", VLLM, .body = "{\"prompt\":[0]}"},
    [PAGE_LOADS] = {.target = "/v1/loads?include=core", .kinds = SGLANG},
    [PAGE_SGLANG_INFO] = {.target = "/server_info", .kinds = SGLANG},
    [PAGE_ABORT] = {"/abort_requests", VLLM, .body = "{\"request_ids\":[\"tailgate-probe\"]}"},
    [PAGE_VLLM_INFO] = {.target = "/server_info?config_format=json", .kinds = VLLM},
    [PAGE_GUARDED] = {.target = SGLANG_GUARDED_PAGE, .kinds = SGLANG},
    /* The route takes only a POST, and SGLang checks the key before the method. */
    [PAGE_GUARDED_CALL] = {.target = SGLANG_GUARDED_CALL, .kinds = SGLANG},
};

struct survey_run {
    struct event_base *base;
    struct buf headers;
    uint64_t timeout_ns;
    size_t unfinished;
};

const char *page_target(enum page_name name)
{
    return pages[name].target;
}

const struct page *survey_page(const struct survey *survey, const char *target)
{
    for (size_t i = 0; i < PAGE_COUNT; i++)
        if (survey->pages[i].status && strcmp(pages[i].target, target) == 0)
            return &survey->pages[i];
    return NULL;
}

/* Two pages are asked for only where the others leave a doubt. */
static bool is_wanted(const struct survey *survey, enum page_name name)
{
    if (!(pages[name].kinds & 1U << survey->kind))
        return false;
    if (name != PAGE_ABORT)
        return name != PAGE_GUARDED_CALL || survey->pages[PAGE_GUARDED].status == 404;
    char *release = json_string_dup(json_get(survey->pages[PAGE_VERSION].json, "version"));
    bool promised =
        release && survey->pages[PAGE_PAUSED].status == 200 && capabilities_of(&kind_vllm, release) & CAN_ABORT;
    free(release);
    return !promised;
}

static enum surveyed_kind kind_called(const char *name)
{
    static const char *const names[] = {
        [SURVEYED_VLLM] = "vllm", [SURVEYED_SGLANG] = "sglang", [SURVEYED_LLAMA] = "llama"};
    for (enum surveyed_kind kind = SURVEYED_VLLM; kind < SURVEYED_OTHER; kind++)
        if (strcmp(name, names[kind]) == 0)
            return kind;
    return SURVEYED_OTHER;
}

static void recognise(struct survey *survey, struct str json)
{
    if (pages[survey->at].sign && json_get(json, pages[survey->at].sign).ptr)
        survey->kind = pages[survey->at].shows;
    struct str owner = json_get(json_first(json_get(json, "data")), "owned_by");
    for (int i = 0; engine_kind_name(i); i++)
        if (engine_kind_at(i)->owned_by[0] && json_string_is(owner, engine_kind_at(i)->owned_by[0]))
            survey->kind = kind_called(engine_kind_name(i));
}

static void ask(struct survey *survey);

static void on_done(void *arg, const struct http_result *result)
{
    struct survey *survey = arg;
    survey->outcome = result->outcome;
    if (result->outcome == HTTP_REPLIED) {
        struct page *page = &survey->pages[survey->at];
        page->status = result->reply->status;
        page->body = buf_take(&result->reply->body);
        page->json = page->status == 200 ? json_parse(buf_str(&page->body), NULL) : STR_NONE;
        if (survey->kind == SURVEYED_UNKNOWN)
            recognise(survey, page->json);
        do
            survey->at++;
        while (survey->at < PAGE_COUNT && !is_wanted(survey, survey->at));
    } else if (survey->at == PAGE_GUARDED_CALL) { /* That only leaves the question to the engine's flags. */
        survey->at++;
    } else {
        survey->problem = mem_strdup(result->problem);
    }
    if (!survey->problem && survey->at < PAGE_COUNT)
        ask(survey);
    else if (--survey->run->unfinished == 0)
        event_base_loopbreak(survey->run->base);
}

static void ask(struct survey *survey)
{
    static const struct http_call_handler handler = {.done = on_done};
    struct str body = str_from(pages[survey->at].body);
    /* vLLM's first answer there waits for `pip list` and the like. */
    uint64_t patience = survey->at == PAGE_VLLM_INFO ? 6 : 1;
    struct http_request request = {.method = body.ptr ? "POST" : "GET",
                                   .target = str_from(pages[survey->at].target),
                                   .headers = buf_str(&survey->run->headers),
                                   .body = &body,
                                   .body_parts = body.ptr != NULL,
                                   .timeout_ns = patience * survey->run->timeout_ns,
                                   .max_body = MAX_PAGE_BYTES,
                                   .fresh = true};
    http_call_start(survey->origin, &request, &handler, survey);
}

struct survey *surveys_run(const char *urls, const struct fleet_options *options, size_t *count)
{
    struct buf list = {0};
    struct error unused; /* the setting was checked when it was read */
    for (struct str rest = str_from(urls), entry; engine_urls_next(&rest, &entry);) {
        struct survey survey = {0};
        if (!engine_url_parse(entry, &survey.url, &unused))
            continue;
        survey.name = engine_url_name(&survey.url);
        survey.kind = survey.url.kind ? kind_called(survey.url.kind->name) : SURVEYED_UNKNOWN;
        buf_add(&list, &survey, sizeof survey);
    }
    struct survey *surveys = (struct survey *)list.ptr;
    *count = list.len / sizeof *surveys;

    struct survey_run run = {.base = loop_new(false), .timeout_ns = options->probe_timeout_ns};
    buf_add_text(&run.headers, "Content-Type: application/json\r\nConnection: close\r\n");
    if (options->engine_token)
        buf_printf(&run.headers, "Authorization: Bearer %s\r\n", options->engine_token);
    for (size_t first = 0; first < *count; first += AT_ONCE) {
        size_t end = MIN(first + AT_ONCE, *count);
        run.unfinished = end - first;
        for (size_t i = first; i < end; i++) {
            surveys[i].run = &run;
            surveys[i].origin = http_origin_new(run.base, &surveys[i].url.http);
            ask(&surveys[i]);
        }
        event_base_dispatch(run.base);
        for (size_t i = first; i < end; i++) {
            http_origin_free(surveys[i].origin);
            surveys[i].origin = NULL;
            surveys[i].run = NULL;
        }
    }
    event_base_free(run.base);
    buf_free(&run.headers);
    return surveys;
}

void surveys_free(struct survey *surveys, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        for (size_t page = 0; page < PAGE_COUNT; page++)
            buf_free(&surveys[i].pages[page].body);
        free(surveys[i].name);
        free(surveys[i].problem);
    }
    free(surveys);
}
