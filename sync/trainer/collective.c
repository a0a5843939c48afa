/* The collective that a trainer forms with what it takes for one engine: its size, and each real engine's ranks. */
#include "sync/ranks.h"
#include "sync/trainer/admin.h"

#include <stdlib.h>

bool engines_have(const struct buf *engines, const struct engine *engine)
{
    for (size_t i = 0; i < engines_count(engines); i++)
        if (engines_at(engines, i) == engine)
            return true;
    return false;
}

static bool may_join(const struct engine *engine)
{
    return engine_is_there(engine) && !engine->retired;
}

/* An engine that does not answer keeps what detection found. */
static void on_measured(void *arg, enum sequence_outcome outcome, const char *problem)
{
    (void)outcome, (void)problem;
    struct admin *admin = arg;
    if (--admin->measures_awaited == 0)
        timer_soon(&admin->timer);
}

enum stage_result group_measure(struct admin *admin)
{
    const struct fleet *fleet = admin->daemon->fleet;
    if (admin->order.op != OP_WORLD_SIZE && !admin->order.rank_offset.ptr)
        return STAGE_NEXT;
    admin->measures = mem_zalloc(fleet->engine_count * sizeof *admin->measures);
    for (size_t i = 0; i < fleet->engine_count; i++) {
        struct engine *engine = fleet->engines[i];
        if (!may_join(engine) || !engine->capabilities.kind->sync)
            continue;
        struct call_sequence *sequence = &admin->measures[admin->measure_count++];
        sequence_init(sequence, engine);
        sequence_run(sequence, engine->capabilities.kind->sync->measure, NULL, NULL, fleet->options.probe_timeout_ns,
                     on_measured, admin);
    }
    admin->measures_awaited = admin->measure_count;
    return admin->measure_count ? STAGE_STARTED : STAGE_NEXT;
}

/*
 * Fills a holder for each engine, and returns their GPUs, or 0. If none tells its size they share `workers` equally,
 * as the trainers themselves assume.
 */
static uint32_t lay_out(const struct buf *engines, int64_t workers, struct rank_holder *holders, struct error *error)
{
    size_t count = engines_count(engines);
    struct rank_holder **sorted = mem_zalloc(count * sizeof(struct rank_holder *));
    bool known = false;
    for (size_t i = 0; i < count; i++) {
        holders[i] = (struct rank_holder){engines_at(engines, i)->url, engine_topology(engines_at(engines, i)), 0};
        sorted[i] = &holders[i];
        known |= holders[i].topology.gpus > 0;
    }
    for (size_t i = 0; !known && i < count; i++)
        holders[i].topology.gpus = (uint32_t)((uint64_t)workers / count);
    error_set(error, "no engine is up; see /tailgate/v1/status");
    uint32_t gpus = ranks_lay_out(sorted, count, false, error);
    free(sorted);
    return gpus;
}

static void add_calls(struct admin *admin, const struct buf *engines, const struct rank_holder *holders)
{
    const struct admin_request *order = &admin->order;
    struct str body = buf_str(&admin->message.body);
    struct buf *group = &admin->daemon->trainer.group;
    group->len = 0;
    for (size_t i = 0; i < engines_count(engines); i++) {
        struct admin_call *call = fanout_add(&admin->relay, engines_at(engines, i));
        call->engine->weights->group.layout = 0; /* a group that one of our own syncs had kept is replaced */
        if (!order->rank_offset.ptr)
            continue;
        engines_add(group, call->engine);
        size_t at = (size_t)(order->rank_offset.ptr - body.ptr);
        buf_add_str(&call->body, str_slice(body, 0, at));
        buf_add_i64(&call->body, order->first_rank + holders[i].rank_offset +
                                     (order->traits & TRAIT_OWN_RANKS ? holders[i].topology.first_gpu : 0));
        buf_add_str(&call->body, str_slice(body, at + order->rank_offset.len, body.len));
    }
}

/* The engines that were counted go first, since the fleet may have changed since the trainer asked. */
static void join(struct admin *admin, const struct buf *present, struct rank_holder *holders)
{
    const struct admin_request *order = &admin->order;
    const struct buf *counted = &admin->daemon->trainer.counted;
    struct error error;
    bool as_counted = order->rank_offset.ptr && lay_out(counted, order->workers, holders, &error) == order->workers;
    for (size_t i = 0; as_counted && i < engines_count(counted); i++)
        as_counted = engines_have(present, engines_at(counted, i));
    uint32_t gpus = as_counted ? (uint32_t)order->workers : lay_out(present, order->workers, holders, &error);
    if (!order->rank_offset.ptr || gpus == order->workers)
        add_calls(admin, as_counted ? counted : present, holders);
    else if (!gpus)
        admin_refuse(admin, 503, "no_world_size", "%s", error.text);
    else
        admin_refuse(admin, 409, "wrong_world_size",
                     "the trainer expects %lld GPUs in the engines, and the %zu engines that are up have %u, so the "
                     "group would never form",
                     (long long)order->workers, engines_count(present), gpus);
}

enum stage_result group_lay_out(struct admin *admin)
{
    const struct fleet *fleet = admin->daemon->fleet;
    struct buf *counted = &admin->daemon->trainer.counted, present = {0};
    if (admin->order.op != OP_WORLD_SIZE && admin->order.op != OP_JOIN)
        return STAGE_NEXT;
    for (size_t i = 0; i < fleet->engine_count; i++)
        if (may_join(fleet->engines[i]))
            engines_add(&present, fleet->engines[i]);
    struct rank_holder *holders = mem_zalloc(MAX(fleet->engine_count, engines_count(counted)) * sizeof *holders);
    struct error error;
    uint32_t gpus = admin->order.op == OP_JOIN ? 0 : lay_out(&present, 0, holders, &error);
    if (admin->order.op == OP_JOIN) {
        join(admin, &present, holders);
    } else if (gpus) {
        counted->len = 0;
        buf_add_str(counted, buf_str(&present));
        admin->status = 200;
        buf_printf(&admin->answer, "{\"world_size\":%u}", gpus);
    } else {
        admin_refuse(admin, 503, "no_world_size", "%s", error.text);
    }
    free(holders);
    buf_free(&present);
    return STAGE_NEXT;
}
