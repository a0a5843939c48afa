/*
 * The two ends of a round. Its engines are in doubt on disk before any is touched. They return to routing as soon as
 * they have resumed, before that doubt is lifted on disk: a crash in between only fences them.
 */
#include "base/log.h"
#include "engines/weights.h"
#include "sync/managed/driver.h"

static uint64_t disk_timeout(const struct sync *sync)
{
    return MIN(sync->coordinator->options.phase_timeout_ns, DISK_TIMEOUT_NS);
}

static bool publishes(const struct sync *sync)
{
    return sync->request.publish && sync_machine_outcome(&sync->machine) == SYNC_COMMITTED;
}

static void on_saved(void *arg)
{
    sync_end_phase(arg);
}

/* A commit that is slow to reach the disk leaves the journal's doubt there. */
static void on_disk_timeout(struct sync *sync)
{
    if (sync->machine.phase == PHASE_JOURNAL) {
        sync_fail(sync, "the state folder's disk did not answer in time");
        if (!sync->machine.aborted)
            sync_machine_distrust_round(&sync->machine);
    } else if (publishes(sync)) {
        mem_replace(&sync->marker_error, sync->look ? "the checkpoint's disk did not answer in time"
                                                    : "the state folder's disk did not answer in time");
    }
    fleet_journal(sync->fleet, NULL, NULL);
    source_cancel(&sync->look);
    sync_end_phase(sync);
}

static void put_in_doubt(struct participant *participant)
{
    struct engine *engine = participant->engine;
    struct weights *weights = engine->weights;
    const struct sync_calls *calls = engine->capabilities.kind->sync;
    bool seems_paused = engine->health == HEALTH_PAUSED, forgotten = weights_are_lost(engine->fleet);
    weights->in_doubt |= forgotten;
    weights->left_open |= forgotten;
    weights->paused_by_us |= seems_paused && (engine->weights->stray_pause_ns || forgotten);
    participant->before = *weights;
    member_of(participant)->was_fenced = engine->weights->fence;
    participant->task.was_in_doubt = weights->in_doubt;
    bool freezes = participant->task.freezes = participant->sync->mode == MODE_KEEP && !engine->weights->fence;
    participant->task.was_left_open = weights->left_open;
    weights->left_open |= participant->group && !participant->sync->request.has_extension;
    weights->in_doubt = true;
    engine->weights->failed_trial = false;
    /* Someone else's pause is left to them, unless calls of ours are there: it may not be one that stops them. */
    weights->paused_by_us |= calls->pause && (freezes || !calls->pauses_only_to_freeze) &&
                             (!seems_paused || (freezes && engine_in_flight(engine)));
}

void commit_journal(struct sync *sync)
{
    FOR_EACH_PARTICIPANT (participant, sync) {
        struct engine *engine = participant->engine;
        if (!member_of(participant)->in_round)
            continue;
        prober_interrupt(engine);
        engine->weights->updating = true;
        engine_publish(engine);
        put_in_doubt(participant);
    }
    waves_hurry(&sync->fleet->sched->waves); /* so that they are recorded under the version that they ran on */
    sync_set_timeout(sync, disk_timeout(sync), on_disk_timeout);
    fleet_journal(sync->fleet, on_saved, sync);
}

static struct participant *participant_of(const struct sync *sync, const struct engine *engine)
{
    FOR_EACH_PARTICIPANT (participant, sync)
        if (participant->engine == engine)
            return participant;
    return NULL;
}

/* An engine that has joined the fleet since the sync began is left behind too. */
static void advance_version(struct sync *sync)
{
    struct fleet *fleet = sync->fleet;
    const struct sync_request *request = &sync->request;
    sync->advanced = !fleet->weights->managed || strcmp(fleet->weights->version, request->version) != 0;
    const char *path = request->method == METHOD_DISK || request->from_disk.ptr ? request->path : NULL;
    if (sync->advanced || (path && !fleet->weights->path)) {
        fleet->weights->path_reused = path && str_is(str_from(fleet->weights->path), path);
        fleet->weights->path_mark = path ? sync->path_mark : 0;
        mem_replace(&fleet->weights->path, path);
    }
    mem_replace(&fleet->weights->version, request->version);
    fleet->weights->managed = fleet->weights->borne_out = true;
    fleet->weights->may_be_new_run = fleet->weights->version_counted = false;
    if (sync->advanced)
        weights_forget_departed(fleet);
    if (request->buckets.len) {
        manifest_free(&sync->coordinator->manifest);
        sync->coordinator->manifest = sync->manifest;
        sync->manifest = (struct manifest){0};
    }
    for (size_t i = 0; sync->advanced && i < fleet->engine_count; i++) {
        struct engine *engine = fleet->engines[i];
        if (engine->weights->updating)
            continue;
        const struct participant *participant = participant_of(sync, engine);
        bool stays = sync->rolling && !engine->weights->fence && (participant ? is_due(participant) : engine->retired);
        (stays ? weights_keep_serving : weights_leave_behind)(engine);
        engine_publish(engine);
    }
}

static void return_to_routing(struct participant *participant)
{
    const struct sync *sync = participant->sync;
    struct engine *engine = participant->engine;
    enum member_result result = member_of(participant)->result;
    if (result == MEMBER_UNTOUCHED || result == MEMBER_SPARED) {
        engine->weights->in_doubt = participant->before.in_doubt;
        engine->weights->left_open = participant->before.left_open;
        engine->weights->paused_by_us &= participant->before.paused_by_us || participant->was_paused;
        if (result == MEMBER_SPARED && sync_machine_count(&sync->machine, MEMBER_UPDATED))
            weights_forget(engine);
    } else if (result == MEMBER_UPDATED) {
        weights_commit(engine, sync->request.version);
    } else {
        engine->weights->group.layout = 0;
        engine->weights->failed_trial =
            participant == sync->trial && result == MEMBER_FAILED && sync->purpose == PURPOSE_SYNC;
    }
    weights_judge(engine);
    prober_suspect_if_unwatched(engine);
    if (participant->error)
        prober_suspect(engine);
    engine->weights->updating = false;
    if (participant->before.paused_by_us && !engine->weights->paused_by_us)
        engine->health = HEALTH_ALIVE;
    else if (engine->weights->paused_by_us && !engine->weights->in_doubt)
        engine->health = HEALTH_PAUSED; /* its resume failed, and the probes will see to that */
    engine_publish(engine);
    for (uint32_t rank = 0; sync->rolling && result == MEMBER_UPDATED && rank < engine->rank_count; rank++)
        gate_mark_updated(sync->fleet->sched, clock_now(), engine->ranks[rank]->replica);
    if (engine->health != HEALTH_ALIVE || engine->suspect || participant->error)
        prober_refresh(engine);
}

static void note_reopening(struct sync *sync)
{
    if (sync->closed_at_ns && !sync->closed_ns)
        sync->closed_ns = clock_now() - sync->closed_at_ns;
}

void commit_release(struct sync *sync)
{
    struct fleet *fleet = sync->fleet;
    if (!sync->closed_at_ns || !fleet->sched->gate.closed)
        return;
    for (size_t i = 0; i < fleet->engine_count; i++) {
        if (fleet->engines[i]->weights->outgoing) {
            weights_leave_behind(fleet->engines[i]);
            engine_publish(fleet->engines[i]);
        }
    }
    if (sync->advanced)
        weights_forget_departed(fleet);
    gate_open(fleet->sched, clock_now(), sync->advanced);
    note_reopening(sync);
    fleet_changed(fleet);
}

static void on_published(void *arg, const struct source_answer *answer)
{
    struct sync *sync = arg;
    if (answer->problem)
        log_error("sync to %s: %s", sync->request.version, answer->problem);
    mem_replace(&sync->marker_error, answer->problem);
    sync_end_phase(sync);
}

static void publish(void *arg)
{
    struct sync *sync = arg;
    const struct sync_request *request = &sync->request;
    source_look(&sync->look, sync->coordinator->disk,
                &(struct source_question){request->path, NULL, request->publish, request->version}, on_published, sync);
}

void commit_round(struct sync *sync)
{
    const struct sync_machine *machine = &sync->machine;
    bool updated = sync_machine_count(machine, MEMBER_UPDATED) > 0;
    if (updated && !machine->moved)
        advance_version(sync);
    FOR_EACH_PARTICIPANT (participant, sync)
        if (member_of(participant)->in_round)
            return_to_routing(participant);
    if (!sync_machine_goes_on(machine))
        commit_release(sync);
    else if (updated)
        note_reopening(sync);
    sync_set_timeout(sync, disk_timeout(sync), on_disk_timeout);
    fleet_journal(sync->fleet, publishes(sync) ? publish : on_saved, sync);
}
