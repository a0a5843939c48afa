/* The collective that a trainer forms with what it takes for one engine: its size, and each real engine's ranks. */
#include "base/log.h"
#include "sync/core/checks.h"
#include "sync/core/ranks.h"
#include "sync/trainer/stages.h"

static bool is_present(const struct engine *engine)
{
    return engine_is_there(engine) && !engine->retired;
}

static bool deployment_is_present(const struct engine *engine)
{
    struct topology topology = engine_topology(engine);
    if (!topology.lockstep || !topology.deployment)
        return true;
    uint32_t ranks = 0;
    FOR_EACH_ENGINE (peer, engine->fleet) {
        struct topology other = engine_topology(peer);
        if (!step_together(&topology, &other))
            continue;
        if (!is_present(peer))
            return false;
        ranks += other.ranks;
    }
    return ranks >= topology.deployment_ranks;
}

engine_list collective_candidates(const struct fleet *fleet)
{
    engine_list present = {0};
    FOR_EACH_ENGINE (engine, fleet) {
        if (is_present(engine) && deployment_is_present(engine))
            VEC_ADD(&present, engine);
        else if (is_present(engine))
            log_warn("%s takes no part in a trainer's update: a rank of its deployment is missing", engine->url);
    }
    return present;
}

/* An engine that does not answer keeps what detection found. */
static void on_measured(void *arg, enum sequence_outcome outcome, const char *problem)
{
    (void)outcome, (void)problem;
    struct trainer_call *call = arg;
    if (--call->measures_awaited == 0)
        timer_soon(&call->timer);
}

enum stage_result collective_measure(struct trainer_call *call)
{
    const struct fleet *fleet = call->trainer->fleet;
    if (call->request.op == OP_JOIN && !call->request.rank_offset.ptr)
        return STAGE_NEXT;
    FOR_EACH_ENGINE (engine, fleet)
        if (is_present(engine) && engine->capabilities.kind->sync)
            VEC_ADD(&call->measures, (struct call_sequence){.engine = engine});
    VEC_FOR_EACH (sequence, &call->measures) { /* They start only now that none will move. */
        struct engine *engine = sequence->engine;
        sequence_init(sequence, engine);
        sequence_run(sequence, engine->capabilities.kind->sync->measure, NULL, NULL, fleet->options.probe_timeout_ns,
                     on_measured, call);
    }
    call->measures_awaited = call->measures.count;
    return call->measures.count ? STAGE_STARTED : STAGE_NEXT;
}

/*
 * Fills a holder for each engine, and returns their GPUs, or 0. If none tells its size they share `workers` equally,
 * as the trainers themselves assume.
 */
static uint32_t lay_out(const engine_list *engines, int64_t workers, struct rank_holder *holders, struct error *error)
{
    struct rank_holder **sorted = mem_zalloc(engines->count * sizeof(struct rank_holder *));
    bool known = false;
    for (size_t i = 0; i < engines->count; i++) {
        holders[i] = (struct rank_holder){engines->items[i]->url, engine_topology(engines->items[i]), 0};
        sorted[i] = &holders[i];
        known |= holders[i].topology.gpus > 0;
    }
    for (size_t i = 0; !known && i < engines->count; i++)
        holders[i].topology.gpus = (uint32_t)((uint64_t)workers / engines->count);
    error_set(error, "no engine is up; see /tailgate/v1/status");
    uint32_t gpus = ranks_lay_out(sorted, engines->count, false, error);
    free(sorted);
    return gpus;
}

enum stage_result collective_answer_size(struct trainer_call *call)
{
    engine_list present = collective_candidates(call->trainer->fleet);
    struct rank_holder *holders = mem_zalloc(present.count * sizeof *holders);
    struct error error;
    uint32_t gpus = lay_out(&present, 0, holders, &error);
    free(holders);
    if (!gpus) {
        VEC_FREE(&present);
        return call_refuse(call, 503, "no_world_size", "%s", error.text);
    }
    VEC_FREE(&call->trainer->counted);
    call->trainer->counted = present;
    call->status = 200;
    buf_printf(&call->answer, "{\"world_size\":%u}", gpus);
    return STAGE_NEXT;
}

static void add_calls(struct trainer_call *call, const engine_list *engines, const struct rank_holder *holders)
{
    const struct admin_request *request = &call->request;
    struct str body = buf_str(&call->message.body);
    call->trainer->group.count = 0;
    for (size_t i = 0; i < engines->count; i++) {
        struct admin_call *join = fanout_add(&call->relay, engines->items[i]);
        weights_on_group_broken(join->engine); /* This replaces any group that a sync has kept. */
        if (!request->rank_offset.ptr)
            continue;
        VEC_ADD(&call->trainer->group, join->engine);
        size_t at = (size_t)(request->rank_offset.ptr - body.ptr);
        buf_add_str(&join->body, str_slice(body, 0, at));
        buf_add_i64(&join->body, request->first_rank + holders[i].rank_offset +
                                     (request->traits & TRAIT_OWN_RANKS ? holders[i].topology.first_gpu : 0));
        buf_add_str(&join->body, str_slice(body, at + request->rank_offset.len, body.len));
    }
}

/* The engines that were counted go first, since the fleet may have changed since the trainer asked. */
enum stage_result collective_lay_out(struct trainer_call *call)
{
    const struct admin_request *request = &call->request;
    const engine_list *counted = &call->trainer->counted;
    engine_list present = collective_candidates(call->trainer->fleet);
    struct rank_holder *holders = mem_zalloc(MAX(present.count, counted->count) * sizeof *holders);
    struct error error;
    bool as_counted =
        request->rank_offset.ptr && lay_out(counted, request->workers, holders, &error) == request->workers;
    VEC_FOR_EACH (engine, counted)
        as_counted &= engine_list_has(&present, *engine);
    uint32_t gpus = as_counted ? (uint32_t)request->workers : lay_out(&present, request->workers, holders, &error);
    if (!request->rank_offset.ptr || gpus == request->workers)
        add_calls(call, as_counted ? counted : &present, holders);
    else if (!gpus)
        call_refuse(call, 503, "no_world_size", "%s", error.text);
    else
        call_refuse(call, 409, "wrong_world_size",
                    "the trainer expects %lld GPUs in the engines, and the %zu engines that are up have %u, so the "
                    "group would never form",
                    (long long)request->workers, present.count, gpus);
    free(holders);
    VEC_FREE(&present);
    return call->status ? STAGE_STOP : STAGE_NEXT;
}
