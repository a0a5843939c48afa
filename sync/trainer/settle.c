/*
 * The end of a trainer's update. Unless it was refused outright, the fleet's version moves on even if no engine reached
 * it: the trainer may not have noticed, and would take the old weights' tokens for new.
 */
#include "base/log.h"
#include "dispatch/request/spans.h"
#include "dispatch/routes/routes.h"
#include "engines/prober.h"
#include "engines/weights.h"
#include "sync/trainer/update.h"

enum stage_result update_verify(struct admin *admin)
{
    const struct update *update = &admin->daemon->trainer.update;
    if (!admin->settles || update_was_refused(update))
        return STAGE_NEXT;
    fanout_clear(&admin->aside);
    FOR_EACH_MEMBER (member, update) {
        const struct engine_kind *kind = member->engine->capabilities.kind;
        if (member->reached && update->bracket_open)
            member_fail(member, "the trainer began an update, and did not finish it");
        else if (member->reached && !member->complete)
            member_fail(member, !update->advances ? "a sleep dropped its weights, and no update followed"
                                                  : "it lacks the base weights, or an adapter");
        if (member->reached && !member->error && kind->stamp_is_label)
            buf_add_text(&fanout_add(&admin->aside, member->engine)->target, weights_label_route(member->engine));
    }
    admin_call_aside(admin, "GET", STR_NONE);
    return STAGE_STARTED;
}

bool update_shows_own_label(const struct update *update, const struct admin_call *call)
{
    const char *stamp = call->engine->seen.stamp;
    weights_see_label(call->engine, call->problem ? STR_NONE : json_parse(buf_str(&call->reply.body), NULL));
    return *stamp && (str_is(str_from(update->label), stamp) || str_is(str_from(update->version), stamp));
}

static void check_label(const struct update *update, const struct admin_call *call)
{
    const char *stamp = call->engine->seen.stamp;
    bool shows_ours = update_shows_own_label(update, call);
    struct error error;
    if (call->problem && call->reply.status != 404)
        error_set(&error, "its version could not be read: %s", call->problem);
    else if (*stamp && !shows_ours)
        error_set(&error, "it reports version %s, so it may have restarted", stamp);
    else
        return;
    member_fail(update_member(update, call->engine), error.text);
}

/* The ranks of such a deployment step together, and none can resume without the others. */
static void fail_deployments(const struct update *update)
{
    FOR_EACH_MEMBER (failed, update) {
        struct topology topology = engine_topology(failed->engine);
        if (!failed->error || !topology.lockstep || !topology.deployment)
            continue;
        FOR_EACH_MEMBER (member, update)
            if (str_is(str_from(engine_topology(member->engine).deployment), topology.deployment))
                member_fail(member, "it shares its deployment with an engine that failed");
    }
}

static bool is_updated(const struct member *member)
{
    return member && member->reached && !member->error;
}

static void advance_version(struct daemon *daemon)
{
    struct trainer_state *trainer = &daemon->trainer;
    const struct update *update = &trainer->update;
    struct fleet *fleet = daemon->fleet;
    const char *version = update->version ? update->version : update->label;
    mem_replace(&trainer->version_of_first_base, update_has_first_base(daemon) ? version : NULL);
    mem_replace(&fleet->weights->version, version);
    mem_replace(&fleet->weights->path, NULL);
    fleet->weights->managed = fleet->weights->borne_out = true;
    fleet->weights->may_be_new_run = false;
    fleet->weights->version_counted = !update->version;
    weights_forget_departed(fleet);
    trainer->updates++;
    trainer->hold.weights_changed = true;
    if (update->spans_versions)
        watch_weights_changed(&daemon->watch, trainer->hold.flushed);
    for (size_t i = 0; i < fleet->engine_count; i++) {
        if (!update_member(update, fleet->engines[i])) {
            weights_leave_behind(fleet->engines[i]);
            engine_publish(fleet->engines[i]);
        }
    }
}

static void return_to_routing(const struct update *update, const struct member *member)
{
    struct engine *engine = member->engine;
    if (is_updated(member)) {
        if (update->spans_versions)
            spans_thaw(engine, engine->fleet->weights->version);
        weights_commit(engine, engine->fleet->weights->version);
    } else {
        engine->weights->in_doubt = member->reached || member->was_in_doubt;
        if (update->advances)
            weights_leave_behind(engine);
    }
    weights_judge(engine);
    engine->weights->updating = false;
    engine_publish(engine);
    if (!engine->retired && (engine->suspect || member->error || engine->health != HEALTH_ALIVE))
        prober_refresh(engine);
}

static void record_outcome(struct daemon *daemon, const char *previous_version)
{
    const struct hold *hold = &daemon->trainer.hold;
    const struct update *update = &daemon->trainer.update;
    struct buf replicas = {0};
    struct error cause = {"no engine took part"};
    size_t updated = 0, failed = 0;
    bool refused = update_was_refused(update);
    if (refused)
        error_set(&cause, "%s", update->refusal);
    for (size_t i = 0; i < daemon->fleet->engine_count; i++) {
        const struct engine *engine = daemon->fleet->engines[i];
        const struct member *member = update_member(update, engine);
        const char *error = member ? member->error : NULL;
        updated += is_updated(member);
        if (error && !failed++)
            error_set(&cause, "%s: %s", engine->url, error);
        enum member_result result = is_updated(member)  ? MEMBER_UPDATED
                                    : error             ? MEMBER_FAILED
                                    : member && refused ? MEMBER_UNTOUCHED
                                                        : MEMBER_ABSENT;
        for (uint32_t rank = 0; rank < engine->capabilities.ranks; rank++)
            buf_add(&replicas,
                    &(struct sync_replica_record){engine->ranks[rank]->name, member_result_name(result),
                                                  engine_version(engine), error},
                    sizeof(struct sync_replica_record));
    }
    enum sync_outcome outcome = refused && !failed ? SYNC_ABORTED
                                : !updated         ? SYNC_FAILED_NEEDS_RESTART
                                : failed           ? SYNC_PARTIALLY_COMMITTED
                                                   : SYNC_COMMITTED;
    uint64_t now = clock_now();
    const struct sync_phase_record phases[] = {
        {sync_phase_name(hold->quiesce == QUIESCE_DRAIN ? PHASE_DRAIN : PHASE_PAUSE), hold->began_ns, update->began_ns},
        {sync_phase_name(PHASE_TRANSFER), update->began_ns, now}};
    struct sync_record record = {.version = refused && update->label ? update->label : daemon->fleet->weights->version,
                                 .previous_version = previous_version,
                                 .method = "trainer",
                                 .mode = (const char *const[]){"drain", "abort", "keep"}[hold->quiesce],
                                 .outcome = sync_outcome_name(outcome),
                                 .error = outcome == SYNC_COMMITTED ? NULL : cause.text,
                                 .began_ns = hold->began_ns,
                                 .closed_ns = now - hold->began_ns,
                                 .phases = phases,
                                 .phase_count = COUNT_OF(phases),
                                 .replicas = (const struct sync_replica_record *)replicas.ptr,
                                 .replica_count = replicas.len / sizeof(struct sync_replica_record)};
    if (update->advances || failed || refused) {
        log_write(record.error ? LOG_ERROR : LOG_INFO, "the trainer's update to %s: %s%s%s", record.version,
                  record.outcome, record.error ? ": " : "", record.error ? record.error : "");
        sync_note_outcome(daemon, outcome, &record, NULL);
    }
    buf_free(&replicas);
}

/* As in a sync, the doubt is lifted on disk last: a crash in between only fences engines. */
enum stage_result update_settle(struct admin *admin)
{
    struct daemon *daemon = admin->daemon;
    struct update *update = &daemon->trainer.update;
    if (!admin->settles)
        return STAGE_NEXT;
    admin->settles = false;
    FOR_EACH_CALL (call, &admin->aside)
        check_label(update, call);
    fail_deployments(update);
    char *previous_version = mem_strdup(daemon->fleet->weights->version);
    if (update->advances)
        advance_version(daemon);
    FOR_EACH_MEMBER (member, update)
        return_to_routing(update, member);
    record_outcome(daemon, previous_version);
    mem_replace(&previous_version, NULL);
    update_free(update);
    return update_save(admin);
}
