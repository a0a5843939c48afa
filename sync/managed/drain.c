/* The drain phase: closes the gate, deals with earlier requests as the mode says, and picks the engines of the round.
 */
#include "base/log.h"
#include "sync/managed/driver.h"

enum drain { DRAIN_GOES_ON, DRAIN_OVER, DRAIN_STUCK };

static bool has_earlier_work(const struct engine *engine, bool for_long)
{
    const struct sched *sched = engine->fleet->sched;
    for (uint32_t rank = 0; rank < engine->rank_count; rank++)
        if (gate_awaits(sched, engine->ranks[rank]->replica, for_long))
            return true;
    bool may_serve = !engine->weights->fence && engine->health != HEALTH_DEAD && engine->capabilities.kind &&
                     !engine->draining && !engine->retired && !engine->ranks[0]->replica->updated;
    for (int route = 0; may_serve && route < LANE_COUNT; route++)
        if (engine->capabilities.kind->routes >> route & 1 && queue_oldest(&sched->lanes[route].queue))
            return true;
    return false;
}

/*
 * Requests that wait for weights which no engine holds any more cannot end on them, and do not hold up the drain. Those
 * that only a paused or sleeping engine could finish never will, if whoever stopped it is waiting for this sync.
 */
static enum drain drain_state(const struct sync *sync)
{
    const struct fleet *fleet = sync->fleet;
    bool stuck = false;
    for (size_t i = 0; sync->closed_at_ns && i < fleet->engine_count; i++) {
        const struct engine *engine = fleet->engines[i];
        if (!has_earlier_work(engine, false))
            continue;
        if ((engine->health != HEALTH_PAUSED && engine->health != HEALTH_ASLEEP) || !has_earlier_work(engine, true))
            return DRAIN_GOES_ON;
        stuck = true;
    }
    return stuck ? DRAIN_STUCK : DRAIN_OVER;
}

static bool is_free(const struct engine *engine)
{
    for (uint32_t rank = 0; rank < engine->rank_count; rank++)
        if (!engine->ranks[rank]->replica->leaving || engine->ranks[rank]->replica->in_flight)
            return false;
    return true;
}

/* Picks those that are free, with all of their unit; or, if the drain is over, all that are left. */
static bool pick(struct sync *sync, bool all)
{
    bool picked = false;
    FOR_EACH_PARTICIPANT (participant, sync)
        participant->unit_is_busy = false;
    FOR_EACH_PARTICIPANT (participant, sync)
        sync->participants[member_of(participant)->unit].unit_is_busy |= !all && !is_free(participant->engine);
    FOR_EACH_PARTICIPANT (participant, sync) {
        if (is_due(participant) && !sync->participants[member_of(participant)->unit].unit_is_busy) {
            sync_machine_pick(&sync->machine, (size_t)(participant - sync->participants));
            picked = true;
        }
    }
    return picked;
}

static uint32_t staleness_limit(const struct sync *sync)
{
    return sync->coordinator->options.max_staleness ? sync->coordinator->options.max_staleness : ANY_STALENESS;
}

static void on_deadline(struct sync *sync);

static void await_deadline(struct sync *sync)
{
    uint64_t now = clock_now();
    if (sync->drain_deadline_ns)
        sync_set_timeout(sync, sync->drain_deadline_ns > now ? sync->drain_deadline_ns - now : 0, on_deadline);
    fleet_changed(sync->fleet);
}

static void start_clock(struct sync *sync)
{
    uint64_t timeout_ns = sync->coordinator->options.drain_timeout_ns;
    sync->drain_deadline_ns = timeout_ns ? clock_now() + timeout_ns : 0;
}

/* Once some replicas serve the new version, the sync can no longer be cancelled. */
static void escalate(struct sync *sync, const char *why)
{
    const struct coordinator *coordinator = sync->coordinator;
    struct sched *sched = sync->fleet->sched;
    struct buf cause = {0};
    buf_add_text(&cause, why);
    coordinator->events->name_holdouts(coordinator->arg, &cause);
    enum escalation escalation = (enum escalation)coordinator->options.escalation;
    if (escalation == ESCALATE_CARRY && sched->gate.earlier != EARLIER_FINISH)
        escalation = ESCALATE_CANCEL_SYNC;
    if (escalation == ESCALATE_CANCEL_SYNC && sync->machine.moved)
        escalation = ESCALATE_ABORT_REQUESTS;
    log_warn("sync to %s escalates to %s: %s", sync->request.version, escalation_name((int)escalation),
             buf_text(&cause));
    if (escalation == ESCALATE_CANCEL_SYNC) {
        sync_fail(sync, "%s", buf_text(&cause));
        sync_end_phase(sync);
    } else {
        if (escalation == ESCALATE_CARRY)
            gate_defer(sched, clock_now(), EARLIER_CUT, staleness_limit(sync));
        else if (sched->gate.earlier == EARLIER_FINISH) /* those with no token yet lose nothing by waiting */
            gate_defer(sched, clock_now(), EARLIER_FREEZE, 0);
        if (escalation == ESCALATE_ABORT_REQUESTS)
            coordinator->events->end_holdouts(
                coordinator->arg, "a weight sync could wait for this request no longer: see TAILGATE_DRAIN_ESCALATION");
        start_clock(sync);
        await_deadline(sync);
    }
    buf_free(&cause);
}

static void on_deadline(struct sync *sync)
{
    if (drain_state(sync) == DRAIN_OVER)
        drain_poke(sync);
    else
        escalate(sync, "earlier requests did not finish within TAILGATE_DRAIN_TIMEOUT: ");
}

void drain_poke(struct sync *sync)
{
    if (sync->machine.phase != PHASE_DRAIN || sync->abandoned || sync->machine.aborted)
        return;
    enum drain drain = drain_state(sync);
    if ((drain == DRAIN_OVER || sync->rolling) && pick(sync, drain == DRAIN_OVER))
        sync_next_phase(sync); /* at once, before anything else can be placed on them */
    else if (drain == DRAIN_STUCK)
        escalate(sync, "earlier requests cannot finish until their engines are resumed: ");
}

static void begin_rolling(struct sync *sync)
{
    sync->rolling = true;
    FOR_EACH_PARTICIPANT (participant, sync) {
        const struct engine *engine = participant->engine,
                            *first = sync->participants[member_of(participant)->unit].engine;
        for (uint32_t rank = 0; rank < engine->rank_count; rank++)
            engine->ranks[rank]->replica->unit = first->ranks[0]->replica->id;
    }
    gate_roll(sync->fleet->sched);
}

/* Bringing fenced engines to the fleet's own version concerns no request, so the gate stays open for that. */
static void close_gate(struct sync *sync)
{
    const struct fleet *fleet = sync->fleet;
    bool advances = !fleet->weights->managed || strcmp(fleet->weights->version, sync->request.version) != 0,
         serving = false;
    FOR_EACH_PARTICIPANT (participant, sync)
        serving |= is_due(participant) && !participant->engine->weights->fence;
    if (!advances && !serving)
        return;
    sync->closed_at_ns = clock_now();
    start_clock(sync);
    gate_close(fleet->sched);
    enum sync_mode mode = sync->mode;
    if (mode == MODE_ROLLING && advances)
        begin_rolling(sync);
    else if (mode == MODE_CARRY || mode == MODE_KEEP)
        gate_defer(fleet->sched, clock_now(), mode == MODE_CARRY ? EARLIER_CUT : EARLIER_FREEZE, staleness_limit(sync));
}

void drain_begin(struct sync *sync)
{
    if (!sync->closed_at_ns)
        close_gate(sync);
    await_deadline(sync);
}
