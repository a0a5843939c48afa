/* Asks Dynamo for its list of workers, and adds, replaces and retires engines to match. */
#include "engines/roster.h"
#include "base/json/write.h"
#include "base/log.h"
#include "engines/dynamo/discovery.h"
#include "engines/fleet_state.h"
#include "engines/prober.h"
#include "engines/weights.h"

#include <inttypes.h>
#include <stdlib.h>

/* A worker that is merely slow to answer Dynamo is left to our own probes. */
static const char *find_obstacle(const struct engine *engine)
{
    const struct discovery *discovery = engine->fleet->discovery;
    if (engine->worker->standing > STANDING_UNPROBED)
        return discovery_doubt(engine);
    if (discovery->frontend.problem || discovery->model.served)
        return discovery->frontend.problem;
    return "the frontend does not serve its model; TAILGATE_DYNAMO_FRONTEND says where the frontend is";
}

static bool workers_are_alike(const struct worker_list *list)
{
    VEC_FOR_EACH (worker, &list->workers)
        if (worker->world_size != list->workers.items->world_size)
            return false;
    return true;
}

static void complete_capabilities(struct engine *engine)
{
    const struct discovery *discovery = engine->fleet->discovery;
    const struct frontend_model *model = &discovery->model;
    struct capabilities *capabilities = &engine->capabilities;
    /* The frontend reports an aborted generation as one that stopped by itself. */
    capabilities->shown_not_to |= CAN_ABORT;
    capabilities->parallelism.listed_gpus = engine->worker->world_size;
    capabilities->context_tokens = model->context_tokens;
    capabilities->slots = capabilities->slots ? capabilities->slots : model->slots;
    if (!capabilities->kv_tokens && workers_are_alike(&discovery->list))
        capabilities->kv_tokens = model->kv_tokens;
    if (!engine->worker->model)
        return;
    engine->models.len = 0;
    buf_add_text(&engine->models, "{\"data\":[{\"object\":\"model\",\"owned_by\":\"nvidia\"");
    json_put_text(&engine->models, "id", engine->worker->model);
    if (model->context_tokens)
        json_put_int(&engine->models, "max_model_len", model->context_tokens);
    buf_add_text(&engine->models, "}]}");
}

static void publish_all(struct discovery *discovery)
{
    if (discovery->list.model)
        discovery->model = frontend_model(buf_str(&discovery->frontend.metrics), discovery->list.model);
    LIST_FOR_EACH (worker, &discovery->workers, struct discovered_worker, link) {
        if (worker->engine->capabilities.kind)
            complete_capabilities(worker->engine);
        if (!worker->engine->retired)
            engine_publish(worker->engine);
    }
}

static struct discovered_worker *worker_at(const struct discovery *discovery, const char *url)
{
    LIST_FOR_EACH (worker, &discovery->workers, struct discovered_worker, link)
        if (strcmp(worker->engine->url, url) == 0)
            return worker;
    return NULL;
}

static bool is_same_process(const struct discovered_worker *worker, const struct listed_worker *listed)
{
    return worker->id == listed->id && worker->kind == listed->kind && worker->world_size == listed->world_size;
}

/*
 * Behind vLLM's own routes only a sidecar may have restarted, and a new vLLM may have been given the label of a sync
 * that it missed. So there, doubt is not lifted.
 */
static void forget_process(struct discovered_worker *worker)
{
    struct engine *engine = worker->engine;
    log_warn("%s has restarted: it is no longer the worker %" PRIu64, engine->url, worker->id);
    worker->former_id = worker->id;
    prober_start_over(engine, worker->kind == &kind_dynamo);
    weights_leave_behind(engine);
    fleet_evict(engine, "the worker has restarted");
}

static struct discovered_worker *admit(struct discovery *discovery, const struct listed_worker *listed)
{
    struct discovered_worker *worker = worker_at(discovery, listed->url);
    char *entry = mem_printf("%s?%.*s", listed->url, (int)discovery->url.http.query.len,
                             discovery->url.http.query.len ? discovery->url.http.query.ptr : "");
    struct engine *engine = fleet_add(discovery->fleet, str_from(entry));
    if (!worker) {
        worker = engine->worker = mem_zalloc(sizeof *worker);
        worker->engine = engine;
        list_append(&discovery->workers, &worker->link);
    } else if (!is_same_process(worker, listed)) {
        forget_process(worker);
    }
    worker->id = listed->id;
    worker->kind = listed->kind;
    worker->world_size = engine->capabilities.parallelism.listed_gpus = listed->world_size;
    worker->retired_by_us = false;
    engine->source = ENGINE_DISCOVERED;
    prober_interrupt(engine);
    engine_configure(engine, str_from(entry));
    engine->given.kind = listed->kind;
    free(entry);
    return worker;
}

static void take_listed(struct discovery *discovery, const struct listed_worker *listed)
{
    struct discovered_worker *worker = worker_at(discovery, listed->url);
    bool same = worker && is_same_process(worker, listed);
    const struct engine *engine = worker ? worker->engine : fleet_find(discovery->fleet, str_from(listed->url));
    if (!same && engine && engine->refs) {
        if (worker)
            worker->standing = STANDING_REPLACED;
        return;
    }
    if (!same || worker->retired_by_us) {
        worker = admit(discovery, listed);
        log_info("%s is Dynamo's worker %" PRIu64, listed->url, listed->id);
        prober_refresh(worker->engine);
        fleet_save(discovery->fleet);
    }
    worker->standing = STANDING_LISTED;
    mem_replace(&worker->model, listed->model);
}

/* A sync counts a dead worker as absent, and needs none that has been removed or replaced. */
static bool take_unusable(struct discovery *discovery, const struct listed_worker *listed)
{
    LIST_FOR_EACH (worker, &discovery->workers, struct discovered_worker, link) {
        if (worker->id == listed->id && worker->standing == STANDING_UNLISTED && listed->unprobed)
            worker->standing = STANDING_UNPROBED;
        bool gone = worker->engine->retired || worker->engine->health == HEALTH_DEAD;
        if (worker->id == listed->id ? gone : worker->former_id == listed->id && worker->former_id)
            return true;
    }
    return false;
}

/* A frontend that has just started may list nobody. So a worker that still answers is given time to come back. */
static void retire_if_gone(struct discovered_worker *worker)
{
    struct engine *engine = worker->engine;
    if (worker->standing != STANDING_UNLISTED) {
        worker->unlisted_since_ns = 0;
        return;
    }
    uint64_t now = clock_now();
    keep_earlier(&worker->unlisted_since_ns, now);
    bool overdue = now - worker->unlisted_since_ns >= engine->fleet->options.dynamo.timeout_ns;
    if (!engine->retired && (engine->health == HEALTH_DEAD || overdue)) {
        worker->retired_by_us = true;
        fleet_retire(engine);
    }
}

/* Logs a problem when it is new. */
static void note(char **kept, const char *problem)
{
    if (problem && !str_is(str_from(*kept), problem))
        log_warn("%s", problem);
    mem_replace(kept, problem);
}

static void take_list(struct discovery *discovery)
{
    const struct worker_list *list = &discovery->list;
    LIST_FOR_EACH (worker, &discovery->workers, struct discovered_worker, link)
        worker->standing = STANDING_UNLISTED;
    VEC_FOR_EACH (listed, &list->workers)
        if (!listed->problem)
            take_listed(discovery, listed);
    const struct listed_worker *first = NULL;
    VEC_FOR_EACH (listed, &list->workers)
        if (listed->problem && !take_unusable(discovery, listed) && (!first || listed->id < first->id))
            first = listed;
    struct error complaint;
    if (first)
        error_set(&complaint, "the worker %" PRIu64 " cannot be used: %s", first->id, first->problem);
    else
        error_set(&complaint, "%s lists no workers; they need --enable-rl", discovery->name);
    note(&discovery->complaint, first || !list->workers.count ? complaint.text : NULL);
    LIST_FOR_EACH (worker, &discovery->workers, struct discovered_worker, link)
        retire_if_gone(worker);
    publish_all(discovery);
}

static bool read_reply(const struct discovery *discovery, const struct admin_call *call, struct worker_list *list,
                       struct error *error)
{
    if (call->problem)
        return FAIL(error, "%s", call->problem);
    struct str body = buf_str(&call->reply.body);
    int status = call->reply.status;
    if (status == 404)
        return FAIL(error, "status 404; it is on the port DYN_RL_PORT of a frontend started with DYN_ENABLE_RL=true");
    if (status != 200)
        return FAIL(error, "status %d%s: %.*s", status, status / 100 == 3 ? ", a redirect, which is not followed" : "",
                    STR_ARG(body));
    return worker_list_read(body, &discovery->url, discovery->fleet->options.allowed_hosts, list, error);
}

static void on_reply(void *arg, struct admin_call *call)
{
    struct discovery *discovery = arg;
    struct worker_list list;
    struct error error;
    bool read = read_reply(discovery, call, &list, &error);
    admin_call_clear(call);
    discovery->steady = read && discovery->lists && !discovery->outage && list.digest == discovery->list.digest;
    if (read) {
        worker_list_free(&discovery->list);
        discovery->list = list;
        discovery->lists++;
        take_list(discovery);
    } else {
        error_set(&error, "discovery at %s fails: %s", discovery->name, error.text);
    }
    note(&discovery->outage, read ? NULL : error.text);
    for (struct discovery_waiter *first; (first = LIST_FIRST_OF(&discovery->waiters, struct discovery_waiter, link)) &&
                                         first->since_ns <= discovery->began_ns;) {
        discovery_cancel(first);
        first->done(first->arg);
    }
    timer_after(&discovery->timer, discovery->waiters.count ? 0 : discovery->fleet->options.poll_interval_ns);
}

static void ask_for_list(void *arg)
{
    struct discovery *discovery = arg;
    discovery->began_ns = clock_now();
    admin_call_start(&discovery->call, &(struct call_options){.fleet = discovery->fleet,
                                                              .origin = discovery->origin,
                                                              .target = STR(DYNAMO_LIST_PATH),
                                                              .timeout_ns = discovery->fleet->options.dynamo.timeout_ns,
                                                              .max_reply_bytes = DYNAMO_MAX_REPLY_BYTES,
                                                              .done = on_reply,
                                                              .arg = discovery});
}

/* The first list waits for this, so that the workers' capacity is known when they join. */
static void on_frontend_changed(void *arg)
{
    struct discovery *discovery = arg;
    publish_all(discovery);
    if (!discovery->began_ns)
        timer_soon(&discovery->timer);
}

static bool start(struct fleet *fleet, struct error *error)
{
    if (!dynamo_options_check(&fleet->options.dynamo, fleet->options.urls, error))
        return false;
    struct discovery *discovery = fleet->discovery = mem_zalloc(sizeof *discovery);
    discovery->fleet = fleet;
    dynamo_url_parse(fleet->options.dynamo.url, &discovery->url, error);
    discovery->name = engine_url_name(&discovery->url);
    discovery->origin = http_origin_new(fleet->base, &discovery->url.http);
    timer_init(&discovery->timer, fleet->base, ask_for_list, discovery);
    frontend_start(&discovery->frontend, fleet, on_frontend_changed, discovery);
    return true;
}

static void stop(struct fleet *fleet)
{
    struct discovery *discovery = fleet->discovery;
    timer_stop(&discovery->timer);
    admin_call_clear(&discovery->call);
    http_origin_free(discovery->origin);
    frontend_stop(&discovery->frontend);
    worker_list_free(&discovery->list);
    LIST_FOR_EACH (worker, &discovery->workers, struct discovered_worker, link) {
        free(worker->model);
        free(worker);
    }
    free(discovery->name);
    free(discovery->outage);
    free(discovery->complaint);
    free(discovery);
}

static const char *find_problem(const struct fleet *fleet)
{
    const struct discovery *discovery = fleet->discovery;
    return discovery->outage  ? discovery->outage
           : discovery->lists ? discovery->complaint
                              : "discovery has yet to answer";
}

static void save(const struct engine *engine, struct buf *json)
{
    const struct discovered_worker *worker = engine->worker;
    json_open_object(json, "dynamo");
    json_key(json, "instance_id");
    buf_add_u64(json, worker->id);
    json_put_text(json, "kind", worker->kind->name);
    json_put_int(json, "world_size", worker->world_size);
    json_close_object(json);
}

static void recall(struct fleet *fleet, struct str saved)
{
    struct discovery *discovery = fleet->discovery;
    struct str json = json_get(saved, "dynamo");
    struct listed_worker listed = {.url = json_string_dup(json_get(saved, "url")),
                                   .kind = json_string_is(json_get(json, "kind"), kind_dynamo.name) ? &kind_dynamo
                                                                                                    : &kind_dynamo_vllm,
                                   .world_size = json_count_or(json_get(json, "world_size"), 0)};
    struct error error;
    if (listed.url && str_to_u64(json_get(json, "instance_id"), &listed.id) &&
        !fleet_find(fleet, str_from(listed.url)) &&
        dynamo_origin_check(listed.url, &discovery->url, fleet->options.allowed_hosts, &error))
        admit(discovery, &listed)->standing = STANDING_UNLISTED;
    free(listed.url);
}

static bool has_listed(const struct fleet *fleet)
{
    return fleet->discovery->lists;
}

static void explain_route(const char *path, struct buf *out)
{
    buf_printf(out, "Dynamo's frontend cannot pin %s to a worker: use /v1/completions", path);
}

static struct http_origin *generation_origin(const struct engine *engine)
{
    return engine->fleet->discovery->frontend.origin;
}

const struct discovery_hooks dynamo_discovery = {
    .routes = DYNAMO_ROUTES,
    .explain_route = explain_route,
    .start = start,
    .stop = stop,
    .problem = find_problem,
    .has_listed = has_listed,
    .recall = recall,
    .obstacle = find_obstacle,
    .generation_origin = generation_origin,
    .complete_capabilities = complete_capabilities,
    .save = save,
};
