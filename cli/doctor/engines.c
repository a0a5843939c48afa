/* Reads each engine's pages, and names the flag that would add what is missing. */
#include "base/json/json.h"
#include "cli/doctor/capabilities.h"
#include "engines/capabilities.h"
#include "protocol/prometheus.h"

#include <stdlib.h>

#define SET_SLOTS "add ?slots=N to its URL in TAILGATE_ENGINES"

/* What must be the same on every engine. */
struct alike {
    struct str first, other;
};

struct review {
    struct findings *findings;
    const struct fleet_options *options;
    struct fleet_nccl nccl;
    struct alike models, weights;
};

static void compare(struct alike *alike, struct str value)
{
    if (json_type_of(value) != JSON_STRING)
        return;
    if (!alike->first.ptr)
        alike->first = value;
    else if (!str_equal(alike->first, value))
        alike->other = value;
}

/* A string's text without its quotes, still escaped. */
static struct str inside(struct str value)
{
    return json_type_of(value) == JSON_STRING ? str_slice(value, 1, value.len - 1) : STR("");
}

static struct str first_model(const struct survey *survey)
{
    return json_first(json_get(survey->pages[PAGE_MODELS].json, "data"));
}

static void introduce(struct review *review, const struct survey *survey, const char *kind, struct str release,
                      struct str model, uint32_t slots)
{
    struct buf text = {0};
    buf_printf(&text, "%s%s%.*s", kind, inside(release).len ? " " : "", STR_ARG(inside(release)));
    if (inside(json_get(model, "id")).len)
        buf_printf(&text, ", serving %.*s", STR_ARG(json_get(model, "id")));
    if (survey->url.slots || slots)
        buf_printf(&text, ", %u slots", survey->url.slots ? survey->url.slots : slots);
    char *spelled = str_dup(inside(release));
    if (survey_project_kind(survey) && !release_is_known(survey_project_kind(survey), spelled))
        buf_add_text(&text, "; its release is unknown to tailgate, which cuts and syncs it in the careful way");
    free(spelled);
    findings_add(review->findings, FINDING_OK, NULL, "%s", buf_text(&text));
    buf_free(&text);
    compare(&review->models, json_get(model, "id"));
}

static bool has_series(const struct survey *survey, const char *name)
{
    struct series series;
    struct str rest = buf_str(&survey->pages[PAGE_METRICS].body);
    return prometheus_next(&rest, name, &series);
}

static bool is_missing(const struct survey *survey, enum page_name name)
{
    return survey->pages[name].status == 404 || survey->pages[name].status == 501;
}

/* From a line of `pip list`, such as nvidia-nccl-cu13==2.28.9. */
static void note_nccl(struct fleet_nccl *nccl, struct str packages)
{
    char *text = json_string_dup(packages);
    char *line = text ? strstr(text, "nvidia-nccl-cu") : NULL, *at = line ? strstr(line, "==") : NULL;
    long release = 0;
    for (int part = 0; at && part < 3; part++) {
        long number = strtol(at + (part ? 1 : 2), &at, 10);
        release = release * 100 + number % 100;
        if (number < 0 || (part < 2 && *at != '.'))
            at = NULL;
    }
    if (at && !nccl->release)
        nccl->release = (int)release;
    else if (at && release != nccl->release)
        nccl->other = (int)release;
    free(text);
}

static void review_vllm(struct review *review, const struct survey *survey)
{
    struct findings *findings = review->findings;
    const struct page *pages = survey->pages;
    struct str info = pages[PAGE_VLLM_INFO].json, config = json_get(info, "vllm_config");
    uint32_t slots = json_count_or(json_get(json_get(config, "scheduler_config"), "max_num_seqs"), 0);
    introduce(review, survey, "vLLM", json_get(pages[PAGE_VERSION].json, "version"), first_model(survey), slots);
    compare(&review->weights, json_get(pages[PAGE_WEIGHT_INFO].json, "weight_version"));
    review->nccl.wanted = true;
    if (!json_given(json_get(json_get(info, "vllm_env"), "VLLM_NCCL_SO_PATH")))
        note_nccl(&review->nccl, json_get(json_get(info, "system_env"), "pip_packages"));

    if (!is_missing(survey, PAGE_PAUSED) && is_missing(survey, PAGE_WEIGHT_INFO))
        findings_add(findings, FINDING_WARN, "use a vLLM that has /weight_info",
                     "it cannot show which weights it holds, so any outage fences it until the next sync");
    if (pages[PAGE_VLLM_INFO].status == 500)
        findings_add(findings, FINDING_WARN, "if uv made its environment, put uv on its PATH; otherwise see its log",
                     "/server_info fails, as it does when it cannot list its packages, so its slots are unknown");
    else if (!slots && !survey->url.slots && !is_missing(survey, PAGE_PAUSED) && !survey->problem)
        findings_add(findings, FINDING_WARN, SET_SLOTS, "it does not show its slots");
    if (json_is_true(json_get(pages[PAGE_PAUSED].json, "is_paused")) ||
        json_is_true(json_get(pages[PAGE_SLEEPING].json, "is_sleeping")))
        findings_add(findings, FINDING_WARN, "unless your trainer is about to, POST /wake_up and /resume to it",
                     "it is paused or asleep, so requests will wait");
    if (pages[PAGE_METRICS].status && !has_series(survey, "vllm:num_requests_running"))
        findings_add(findings, FINDING_WARN, "start vLLM without --disable-log-stats",
                     "it has no metrics, so its ranks, KV capacity and load are unknown");
    if (pages[PAGE_RENDER].status == 403)
        findings_add(findings, FINDING_WARN, "add --enable-scale-out", "it refuses /inference/v1/generate");
    if (!survey->problem)
        doctor_check_capabilities(findings, survey, review->options);
}

static void review_sglang(struct review *review, const struct survey *survey)
{
    struct findings *findings = review->findings;
    const struct page *pages = survey->pages;
    struct str info = pages[PAGE_SGLANG_INFO].json, load = json_first(json_get(pages[PAGE_LOADS].json, "loads"));
    uint32_t slots =
        json_count_or(json_get(load, "max_running_requests"), json_count_or(json_get(info, "max_running_requests"), 0));
    introduce(review, survey, "SGLang", json_get(info, "version"), first_model(survey), slots);
    bool label_per_process = json_count_or(json_get(info, "tokenizer_worker_num"), 1) > 1;
    compare(&review->weights,
            json_get(label_per_process ? json_first(json_get(info, "internal_states")) : pages[PAGE_MODEL_INFO].json,
                     "weight_version"));
    review->nccl.wanted = true;

    if (pages[PAGE_READY].status == 503)
        findings_add(findings, FINDING_WARN, "wait for it to start or, if it was paused, POST /continue_generation",
                     "it is not ready, so requests will wait");
    if (is_missing(survey, PAGE_LOADS))
        findings_add(findings, FINDING_WARN, "use an SGLang that has /v1/loads", "it does not show its load");
    if (!slots && !survey->url.slots && !survey->problem)
        findings_add(findings, FINDING_WARN, "add --max-running-requests N", "it does not show its slots");
    if (is_missing(survey, PAGE_METRICS))
        findings_add(findings, FINDING_NOTE, "add --enable-metrics", "traces will not count its preemptions");
    if (!survey->problem)
        doctor_check_capabilities(findings, survey, review->options);
}

/* Whether the command line of a router's child has `flag`, and the word after it. */
static bool has_argument(struct str model, const char *flag, struct str *next)
{
    for (struct str rest = json_elements(json_get(json_get(model, "status"), "args")); json_next(&rest, NULL, next);)
        if (json_string_is(*next, flag))
            return json_next(&rest, NULL, next), true;
    return false;
}

/* The one that its URL names, else the only one that is loaded, else the only one. */
static struct str routers_model(const struct survey *survey)
{
    struct buf wanted = {0};
    url_decode(survey->url.model, true, &wanted);
    struct str named = STR_NONE, loaded = STR_NONE, model = STR_NONE;
    size_t count = 0, loaded_count = 0;
    struct str rest = json_elements(json_get(survey->pages[PAGE_MODELS].json, "data"));
    for (; json_next(&rest, NULL, &model); count++) {
        struct str state = json_get(json_get(model, "status"), "value");
        if (json_string_is(json_get(model, "id"), buf_text(&wanted)))
            named = model;
        if (json_string_is(state, "loaded") || json_string_is(state, "sleeping")) {
            loaded = model;
            loaded_count++;
        }
    }
    buf_free(&wanted);
    return survey->url.model.ptr ? named : loaded_count == 1 ? loaded : count == 1 ? first_model(survey) : STR_NONE;
}

static void review_llama(struct review *review, const struct survey *survey)
{
    struct findings *findings = review->findings;
    struct str props = survey->pages[PAGE_PROPS].json, word = STR_NONE;
    bool router = json_string_is(json_get(props, "role"), "router");
    struct str model = router ? routers_model(survey) : first_model(survey);
    if (router && !model.ptr) {
        findings_add(findings, FINDING_FAIL, "add ?model=NAME to its URL, with a name that its /models lists",
                     "it is not clear which of the router's models to serve");
        return;
    }
    introduce(review, survey, router ? "llama-server router" : "llama-server", json_get(props, "build_info"), model,
              json_count_or(json_get(props, "total_slots"), 0));
    if (!router)
        findings_add(findings, FINDING_WARN, "start it with --models-dir and an absolute path, instead of -m",
                     "it cannot reload weights, so syncs will fail");
    else if (has_argument(model, "--model", &word) && !str_starts(word, "\"/"))
        findings_add(findings, FINDING_WARN, "give --models-dir an absolute path",
                     "tailgate cannot put new weights in its folder");
    if (router ? !has_argument(model, "--metrics", &word) : is_missing(survey, PAGE_METRICS))
        findings_add(findings, FINDING_WARN, "add --metrics", "it does not show its load");
}

static void review_other(struct review *review, const struct survey *survey)
{
    if (survey->kind == SURVEYED_UNKNOWN && !first_model(survey).ptr) {
        findings_add(review->findings, FINDING_FAIL,
                     "check the port or, if this is the engine, add ?kind=generic to its URL",
                     "something answers, but it lists no model and is no engine that tailgate knows");
        return;
    }
    introduce(review, survey, "a generic server", STR_NONE, first_model(survey), 0);
    findings_add(review->findings, FINDING_WARN, "if it is vllm, sglang or llama, add ?kind= and that to its URL",
                 "tailgate can only pass it whole requests, and cannot sync its weights");
    if (!survey->url.slots)
        findings_add(review->findings, FINDING_WARN, SET_SLOTS, "its slots are unknown");
}

static const char *fix_for(enum http_outcome outcome)
{
    switch (outcome) {
    case HTTP_PORT_CLOSED:
        return "start the engine, and check its port. From another host it needs --host 0.0.0.0";
    case HTTP_UNREACHABLE:
        return "check the host's name, and the route to it";
    case HTTP_TIMED_OUT:
        return "look at the engine's log and any firewall. If it is only slow, raise TAILGATE_PROBE_TIMEOUT";
    default:
        return "look at the engine's log, and check that this port speaks plain HTTP";
    }
}

/* False if there is nothing more to say of it. */
static bool review_contact(struct findings *findings, const struct survey *survey, bool has_token)
{
    int models = survey->pages[PAGE_MODELS].status, health = survey->pages[PAGE_HEALTH].status;
    bool keyed = models == 401 || survey->pages[PAGE_PROPS].status == 401;
    if (keyed)
        findings_add(findings, FINDING_FAIL, "set TAILGATE_ENGINE_TOKEN to the engine's --api-key", "%s",
                     has_token ? "it refuses TAILGATE_ENGINE_TOKEN" : "it wants an API key");
    else if (survey->problem)
        findings_add(findings, survey->at > PAGE_READY ? FINDING_WARN : FINDING_FAIL, fix_for(survey->outcome),
                     "no answer to %s: %s", page_target(survey->at), survey->problem);
    else if (health >= 500 || (models != 200 && models != 404))
        findings_add(findings, FINDING_FAIL, "if it is not still loading its model, look at its log",
                     "%s answers with status %d", page_target(health >= 500 ? PAGE_HEALTH : PAGE_MODELS),
                     health >= 500 ? health : models);
    else
        return true;
    return !keyed && survey->problem && survey->at > PAGE_READY;
}

struct fleet_nccl doctor_check_engines(struct findings *findings, const char *urls, const struct fleet_options *options)
{
    static void (*const reviews[])(struct review *, const struct survey *) = {
        [SURVEYED_UNKNOWN] = review_other, [SURVEYED_VLLM] = review_vllm,   [SURVEYED_SGLANG] = review_sglang,
        [SURVEYED_LLAMA] = review_llama,   [SURVEYED_OTHER] = review_other,
    };
    struct review review = {.findings = findings, .options = options};
    struct survey *surveys = surveys_run(urls, options, &findings->engine_count);
    for (size_t i = 0; i < findings->engine_count; i++) {
        findings->engine = surveys[i].name;
        if (review_contact(findings, &surveys[i], options->engine_token != NULL))
            reviews[surveys[i].kind](&review, &surveys[i]);
    }
    findings->engine = NULL;
    if (review.models.other.ptr)
        findings_add(findings, FINDING_WARN, "serve one model under one name, with --served-model-name or --alias",
                     "some serve %.*s and some %.*s, but a request may go to any of them", STR_ARG(review.models.first),
                     STR_ARG(review.models.other));
    if (review.weights.other.ptr)
        findings_add(findings, FINDING_WARN, "sync them before the first wave",
                     "some hold the weights %.*s and some %.*s", STR_ARG(review.weights.first),
                     STR_ARG(review.weights.other));
    surveys_free(surveys, findings->engine_count);
    return review.nccl;
}
