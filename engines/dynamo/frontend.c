/* Polls the frontend's /metrics, which shows that it is there and what its models can hold. */
#include "engines/dynamo/frontend.h"

#include "base/log.h"
#include "engines/dynamo/worker_list.h"
#include "protocol/prometheus.h"

#include <stdlib.h>

#define MISSES_TO_DIE 3

enum figure { CONTEXT, SLOTS, BLOCKS, BLOCK_TOKENS, FIGURES };

/* Goes by the end of the name, since --metrics-prefix changes its beginning. Gives FIGURES for any other series. */
static enum figure figure_of(struct str name)
{
    static const char *const endings[] = {"_model_context_length", "_model_max_num_seqs", "_model_total_kv_blocks",
                                          "_model_kv_cache_block_size"};
    enum figure figure = CONTEXT;
    while (figure < FIGURES && !str_skip_end(&name, endings[figure]))
        figure++;
    return figure;
}

struct frontend_model frontend_model(struct str metrics, const char *model)
{
    uint32_t figures[FIGURES + 1] = {0};
    bool served = false;
    struct series series;
    while (prometheus_next(&metrics, "", &series)) {
        double value = series_value(&series);
        if (figure_of(series.name) == FIGURES || !str_is(series_label(&series, "model"), model))
            continue;
        figures[figure_of(series.name)] = value >= 0 && value <= INT32_MAX ? (uint32_t)value : 0;
        served = true;
    }
    return (struct frontend_model){served, figures[CONTEXT], figures[SLOTS],
                                   (uint64_t)figures[BLOCKS] * figures[BLOCK_TOKENS]};
}

/* Keeps the series about models, and returns false if they are as they were. */
static bool keep_metrics(struct frontend *frontend, struct str all)
{
    struct buf kept = {0};
    struct series series;
    while (prometheus_next(&all, "", &series)) {
        if (figure_of(series.name) == FIGURES)
            continue;
        buf_add(&kept, series.name.ptr, (size_t)(series.value.ptr - series.name.ptr) + series.value.len);
        buf_add_char(&kept, '\n');
    }
    bool changed = !str_equal(buf_str(&kept), buf_str(&frontend->metrics));
    buf_free(&frontend->metrics);
    frontend->metrics = kept;
    return changed;
}

/* The workers' own probes go on succeeding, so nothing else would end the calls that wait on a silent frontend. */
static void evict_if_silent(const struct frontend *frontend)
{
    const struct fleet *fleet = frontend->fleet;
    uint64_t timeout_ns = fleet->options.engine_timeout_ns;
    FOR_EACH_ENGINE (engine, fleet)
        if (timeout_ns && clock_now() >= frontend->heard_ns + timeout_ns && engine->worker && engine_in_flight(engine))
            fleet_evict(engine, "Dynamo's frontend stopped answering");
}

static void take_answer(struct frontend *frontend, const struct admin_call *call)
{
    struct error error;
    bool sound = call->reply.status == 200;
    if (call->problem) {
        error_set(&error, "the frontend, %s, does not answer: %s", frontend->url, call->problem);
        evict_if_silent(frontend);
    } else {
        error_set(&error, "the frontend, %s, answers /metrics with status %d", frontend->url, call->reply.status);
        frontend->heard_ns = clock_now();
    }
    bool changed = !frontend->asked || sound != !frontend->problem;
    if (changed && !sound)
        log_warn("%s", error.text);
    changed |= sound && keep_metrics(frontend, buf_str(&call->reply.body));
    frontend->asked = true;
    mem_replace(&frontend->problem, sound ? NULL : error.text);
    if (changed)
        frontend->changed(frontend->arg);
}

static void on_polled(void *arg, struct admin_call *call)
{
    struct frontend *frontend = arg;
    timer_after(&frontend->timer, frontend->fleet->options.poll_interval_ns);
    frontend->misses = call->outcome == HTTP_TIMED_OUT ? frontend->misses + 1 : 0;
    bool merely_slow = frontend->asked && frontend->misses && frontend->misses < MISSES_TO_DIE;
    if (call->outcome != HTTP_STARVED && !merely_slow)
        take_answer(frontend, call);
    admin_call_clear(call);
}

static void poll_frontend(void *arg)
{
    struct frontend *frontend = arg;
    admin_call_start(&frontend->call, &(struct call_options){.fleet = frontend->fleet,
                                                             .origin = frontend->origin,
                                                             .target = STR("/metrics"),
                                                             .timeout_ns = frontend->fleet->options.probe_timeout_ns,
                                                             .max_reply_bytes = DYNAMO_MAX_REPLY_BYTES,
                                                             .done = on_polled,
                                                             .arg = frontend});
}

void frontend_start(struct frontend *frontend, struct fleet *fleet, void (*changed)(void *arg), void *arg)
{
    struct engine_url url = {.http = dynamo_frontend_url(&fleet->options.dynamo)};
    *frontend = (struct frontend){.fleet = fleet, .url = engine_url_name(&url), .changed = changed, .arg = arg};
    frontend->origin = http_origin_new(fleet->base, &url.http);
    timer_init(&frontend->timer, fleet->base, poll_frontend, frontend);
    timer_soon(&frontend->timer);
}

void frontend_stop(struct frontend *frontend)
{
    timer_stop(&frontend->timer);
    admin_call_clear(&frontend->call);
    http_origin_free(frontend->origin);
    buf_free(&frontend->metrics);
    free(frontend->url);
    free(frontend->problem);
}
