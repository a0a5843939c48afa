#include "sync/managed/driver.h"

#include "base/json/write.h"
#include "base/log.h"
#include "engines/weights.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define HEARTBEAT_NS (5 * SECOND)

void sync_announce(const struct sync *sync, const char *event, struct buf *json)
{
    struct buf line = {0};
    json_open_object(&line, NULL);
    json_put_text(&line, "event", event);
    json_put_raw(&line, NULL, buf_str(json));
    json_close_object(&line);
    if (sync->purpose == PURPOSE_SYNC)
        sync->coordinator->events->announce(sync->coordinator->arg, buf_str(&line));
    buf_free(&line);
    buf_free(json);
}

void sync_explain(const struct sync *sync, struct buf *out)
{
    if (sync->confirmation.waiting)
        buf_add_text(out, "Dynamo's discovery has yet to confirm the workers");
    else if (!sync->begun)
        buf_add_text(out, "an engine is being brought to the last version first");
    else if (sync->machine.phase == PHASE_DRAIN)
        sync->coordinator->events->name_holdouts(sync->coordinator->arg, out);
    else if (sync->machine.phase == PHASE_CHECK && sync->on_timeout && sync->request.path)
        buf_printf(out, "%s%s%s is not there yet, or slow", sync->request.path, sync->request.wait_for ? "/" : "",
                   sync->request.wait_for ? sync->request.wait_for : "");
    else if (sync->awaits_sender && !sync->request.more_buckets)
        buf_printf(out, "the sender has yet to finish bucket %zu", sync->buckets_confirmed);
    else if (sync->awaits_sender)
        buf_printf(out, "the sender has yet to name bucket %zu", sync->buckets_sent);
    else if (sync->machine.awaited)
        buf_printf(out, "%zu engines have yet to answer", sync->machine.awaited);
    else
        buf_add_text(out, "a disk has yet to answer");
}

static void on_heartbeat(void *arg)
{
    struct sync *sync = arg;
    struct buf json = {0}, message = {0};
    sync_explain(sync, &message);
    json_put_text(&json, "phase", sync_phase_name(sync->machine.phase));
    json_put_str(&json, "message", buf_str(&message));
    sync_announce(sync, "waiting", &json);
    buf_free(&message);
    timer_after(&sync->heartbeat, HEARTBEAT_NS);
}

void sync_end_phase(struct sync *sync)
{
    sync->on_timeout = NULL;
    timer_soon(&sync->timer);
}

void sync_set_timeout(struct sync *sync, uint64_t delay_ns, void (*on_timeout)(struct sync *sync))
{
    timer_stop(&sync->timer);
    sync->on_timeout = on_timeout;
    if (on_timeout)
        timer_after(&sync->timer, delay_ns);
}

void sync_fail(struct sync *sync, const char *format, ...)
{
    struct error error;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error.text, sizeof error.text, format, arguments);
    va_end(arguments);
    if (!sync->error)
        sync->error = mem_strdup(error.text);
    sync_machine_abort(&sync->machine);
}

void sync_blame(struct participant *participant, const char *problem)
{
    struct sync *sync = participant->sync;
    if (participant->error)
        return;
    participant->error = mem_printf("%s: %s", sync_phase_name(sync->machine.phase), problem);
    if (sync->purpose != PURPOSE_PLAN)
        log_warn("sync to %s: %s: %s", sync->request.version, participant->engine->url, participant->error);
}

void sync_report(struct participant *participant, enum member_report what, const char *problem)
{
    struct sync *sync = participant->sync;
    if (problem)
        sync_blame(participant, problem);
    if (problem && what != REPORT_ABSENT && !sync->error)
        sync->error = mem_printf("%s: %s", participant->engine->url, participant->error);
    sync_machine_report(&sync->machine, (size_t)(participant - sync->participants), what);
    if (!sync->machine.awaited)
        sync_end_phase(sync);
}

enum member_report report_of(enum sequence_outcome outcome)
{
    return outcome == SEQUENCE_DONE ? REPORT_OK : outcome == SEQUENCE_LOST ? REPORT_LOST : REPORT_FAILED;
}

static void on_sequence_done(void *arg, enum sequence_outcome outcome, const char *problem)
{
    struct participant *participant = arg;
    struct engine *engine = participant->engine;
    const struct sync *sync = participant->sync;
    enum sync_phase phase = sync->machine.phase;
    if (phase == PHASE_PAUSE && participant->sequence.unanswered)
        engine->weights->stray_pause_ns = clock_now() + sync->coordinator->options.phase_timeout_ns;
    if (phase == PHASE_PAUSE && participant->turned_away && !participant->sequence.unanswered)
        engine->weights->paused_by_us = participant->before.paused_by_us;
    if (outcome == SEQUENCE_DONE && phase == PHASE_RESUME)
        engine->weights->paused_by_us = false;
    struct error mismatch;
    if (outcome == SEQUENCE_DONE && (phase == PHASE_VERIFY || phase == PHASE_RESUME) &&
        member_of(participant)->result == MEMBER_UPDATED && engine->capabilities.kind->stamp_is_label &&
        *engine->seen.stamp && strcmp(engine->seen.stamp, sync->request.version) != 0) {
        error_set(&mismatch, "it reports version %s", engine->seen.stamp);
        outcome = SEQUENCE_REFUSED;
        problem = mismatch.text;
    }
    sync_report(participant, report_of(outcome), problem);
}

void sync_run(struct participant *participant, const struct admin_step *steps, sequence_done_fn *done)
{
    prober_suspect_if_unwatched(participant->engine);
    participant->turned_away = false;
    sequence_run(&participant->sequence, steps, &participant->task, NULL,
                 participant->sync->coordinator->options.phase_timeout_ns, done, participant);
}

void sync_run_and_report(struct participant *participant, const struct admin_step *steps)
{
    sync_run(participant, steps, on_sequence_done);
}

static void call_engine(struct participant *participant)
{
    const struct sync *sync = participant->sync;
    struct engine *engine = participant->engine;
    const struct sync_calls *calls = engine->capabilities.kind->sync;
    bool updated = member_of(participant)->result == MEMBER_UPDATED;
    if (sync->machine.phase == PHASE_PAUSE) {
        participant->was_paused = true;
        sync_run_and_report(participant, calls->pause);
    } else if (sync->machine.phase == PHASE_FLUSH) {
        sync_run_and_report(participant, calls->flush);
    } else if (sync->machine.phase == PHASE_VERIFY) {
        engine->seen.stamp[0] = '\0';
        sync_run_and_report(participant, calls->verify);
    } else if (!updated && participant->before.in_doubt) { /* it stays paused over its doubtful weights */
        sync_report(participant, REPORT_OK, NULL);
    } else {
        if (participant->task.freezes && updated)
            sync->coordinator->events->thawed(sync->coordinator->arg, engine, sync->request.version);
        sync_run_and_report(participant, calls->resume);
    }
}

static void call_engines(struct sync *sync)
{
    if (!sync->machine.awaited)
        sync_end_phase(sync);
    FOR_EACH_PARTICIPANT (participant, sync)
        if (member_of(participant)->awaited)
            call_engine(participant);
    if (sync->machine.phase == PHASE_PAUSE && sync->mode == MODE_KEEP)
        sync->coordinator->events->frozen(sync->coordinator->arg);
}

static void name_a_cause(struct sync *sync)
{
    FOR_EACH_PARTICIPANT (participant, sync) {
        enum member_result result = member_of(participant)->result;
        if (!participant->error && (result == MEMBER_FAILED || result == MEMBER_UNKNOWN))
            participant->error = mem_strdup("it shares its transfer, or its deployment, with an engine that failed");
        if (participant->error && !sync->error)
            sync->error = mem_printf("%s: %s", participant->engine->url, participant->error);
    }
    if (!sync->error && !sync->machine.count)
        sync->error = mem_strdup("there are no engines");
    reload_advise(sync);
}

static void tell_outcome(const struct sync *sync, enum sync_outcome outcome)
{
    struct buf replicas = {0};
    FOR_EACH_PARTICIPANT (participant, sync) {
        const struct engine *engine = participant->engine;
        for (uint32_t rank = 0; rank < engine->capabilities.ranks; rank++) {
            struct sync_replica_record replica = {engine->ranks[rank]->name,
                                                  member_result_name(member_of(participant)->result),
                                                  engine_version(engine), participant->error};
            buf_add(&replicas, &replica, sizeof replica);
        }
    }
    struct sync_record record = {
        .version = sync->request.version,
        .previous_version = sync->previous_version,
        .method = sync_method_name((int)sync->request.method),
        .mode = sync->purpose == PURPOSE_CATCH_UP ? "catch_up" : sync_mode_name((int)sync->mode),
        .outcome = sync_outcome_name(outcome),
        .error = outcome == SYNC_COMMITTED ? NULL : sync->error,
        .began_ns = sync->began_ns,
        .closed_ns = sync->closed_ns,
        .phases = (const struct sync_phase_record *)sync->phases.ptr,
        .phase_count = sync->phases.len / sizeof(struct sync_phase_record),
        .replicas = (const struct sync_replica_record *)replicas.ptr,
        .replica_count = replicas.len / sizeof(struct sync_replica_record),
    };
    log_write(outcome == SYNC_COMMITTED ? LOG_INFO : LOG_ERROR, "sync to %s: %s after %.3f s%s%s", record.version,
              record.outcome, ns_to_seconds(clock_now() - sync->began_ns), record.error ? ": " : "",
              record.error ? record.error : "");
    sync->coordinator->events->done(sync->coordinator->arg, sync, outcome, &record);
    buf_free(&replicas);
}

static void finish(struct sync *sync)
{
    enum sync_outcome outcome = sync_machine_outcome(&sync->machine);
    bool is_plan = sync->purpose == PURPOSE_PLAN;
    if (!is_plan)
        commit_release(sync);
    if (!is_plan || sync->machine.aborted)
        name_a_cause(sync);
    sync_abandon(sync);
    coordinator_forget(sync->coordinator, sync, outcome);
    if (is_plan)
        sync->coordinator->events->planned(sync->coordinator->arg, sync);
    else
        tell_outcome(sync, outcome);
    FOR_EACH_PARTICIPANT (participant, sync)
        participant->engine->refs--;
    sync_free(sync);
}

static void begin_phase(struct sync *sync)
{
    static void (*const special[PHASE_DONE])(struct sync * sync) = {
        [PHASE_CHECK] = check_begin,  [PHASE_DRAIN] = drain_begin,       [PHASE_JOURNAL] = commit_journal,
        [PHASE_JOIN] = transfer_join, [PHASE_TRANSFER] = transfer_begin, [PHASE_LEAVE] = transfer_leave,
        [PHASE_COMMIT] = commit_round};
    enum sync_phase phase = sync->machine.phase;
    struct buf json = {0};
    sync->phase_began_ns = clock_now();
    json_put_text(&json, "phase", sync_phase_name(phase));
    sync_announce(sync, "phase", &json);
    (special[phase] ? special[phase] : call_engines)(sync);
}

static void on_source_checked(void *arg, const struct source_answer *answer)
{
    struct sync *sync = arg;
    if (!answer || answer->mark != sync->path_mark) {
        sync_fail(sync, "the weights in %s changed while they were being loaded, or cannot be read",
                  sync->request.path);
        sync_machine_distrust_round(&sync->machine);
    }
    sync_end_phase(sync);
}

static void on_source_silent(struct sync *sync)
{
    source_cancel(&sync->look);
    on_source_checked(sync, NULL);
}

/* These load a checkpoint while its trainer is already at work on the next, perhaps in the same place. */
static bool checks_source_again(struct sync *sync)
{
    sync->source_checked = sync->machine.phase == PHASE_TRANSFER && !sync->source_checked && sync->path_mark &&
                           (sync->rolling || sync->purpose == PURPOSE_CATCH_UP);
    if (sync->source_checked) {
        sync_set_timeout(sync, sync->coordinator->options.phase_timeout_ns, on_source_silent);
        source_look(&sync->look, sync->coordinator->disk, &(struct source_question){.path = sync->request.path},
                    on_source_checked, sync);
    }
    return sync->source_checked;
}

/* SGLang answers for a bucket once its broadcast is queued, so only the sender knows whether the bytes have gone. */
static void distrust_the_disowned(struct sync *sync)
{
    FOR_EACH_PARTICIPANT (participant, sync) {
        if (participant->group && participant->group->disowned && member_of(participant)->result == MEMBER_UPDATED) {
            sync_blame(participant, "the sender gave up, so it may not have received all the weights");
            sync_machine_distrust(member_of(participant));
        }
    }
}

void sync_next_phase(struct sync *sync)
{
    sync_set_timeout(sync, 0, NULL);
    if (confirm_members(&sync->confirmation, sync) || checks_source_again(sync))
        return;
    struct sync_phase_record record = {sync_phase_name(sync->machine.phase), sync->phase_began_ns, clock_now()};
    buf_add(&sync->phases, &record, sizeof record);
    timer_stop(&sync->grace);
    distrust_the_disowned(sync);
    if (sync->machine.phase == PHASE_CHECK)
        check_end(sync);
    sync_machine_advance(&sync->machine);
    if (sync->machine.phase == PHASE_DONE || sync->purpose == PURPOSE_PLAN)
        finish(sync);
    else
        begin_phase(sync);
}

static void on_timer(void *arg)
{
    struct sync *sync = arg;
    void (*on_timeout)(struct sync *) = sync->on_timeout;
    sync->on_timeout = NULL;
    (on_timeout ? on_timeout : sync_next_phase)(sync);
}

struct sync *sync_new(struct coordinator *coordinator, enum sync_purpose purpose, struct sync_request request,
                      struct manifest manifest)
{
    struct sync *sync = mem_zalloc(sizeof *sync);
    struct fleet *fleet = coordinator->fleet;
    *sync = (struct sync){
        .coordinator = coordinator, .fleet = fleet, .purpose = purpose, .request = request, .manifest = manifest};
    sync->mode = request.mode;
    sync->began_ns = sync->phase_began_ns = clock_now();
    timer_init(&sync->timer, fleet->base, on_timer, sync);
    timer_init(&sync->heartbeat, fleet->base, on_heartbeat, sync);
    timer_init(&sync->grace, fleet->base, transfer_on_grace_over, sync);
    timer_after(&sync->heartbeat, HEARTBEAT_NS);
    return sync;
}

bool sync_would_catch_up(const struct engine *engine)
{
    bool ready = engine->weights->in_doubt ? engine->weights->failed_trial &&
                                                 (engine->health == HEALTH_ALIVE || engine->health == HEALTH_PAUSED)
                                           : engine->health == HEALTH_ALIVE;
    return engine->weights->fence && ready && !engine->retired && engine->capabilities.kind->sync;
}

static void enrol(struct sync *sync)
{
    const struct fleet *fleet = sync->fleet;
    size_t count = 0;
    sync->participants = mem_zalloc(fleet->engine_count * sizeof *sync->participants);
    for (size_t i = 0; i < fleet->engine_count; i++) {
        struct engine *engine = fleet->engines[i];
        if (sync->purpose == PURPOSE_CATCH_UP ? !sync_would_catch_up(engine) : engine->retired)
            continue;
        struct participant *participant = &sync->participants[count++];
        *participant = (struct participant){.sync = sync, .engine = engine, .task.request = &sync->request};
        participant->task.turned_away = &participant->turned_away;
        sequence_init(&participant->sequence, engine);
        engine->refs++;
    }
    if (sync->purpose != PURPOSE_PLAN)
        log_info("%s to %s by %s begins, for %zu engines", sync->purpose == PURPOSE_SYNC ? "sync" : "catching up",
                 sync->request.version,
                 sync->request.method == METHOD_DISK ? sync->request.path : sync_method_name((int)sync->request.method),
                 count);
    bool given_up = sync->machine.aborted; /* while it waited */
    sync_machine_start(&sync->machine, mem_zalloc(count * sizeof(struct sync_member)), count);
    sync->machine.aborted = given_up;
    sync_set_timeout(sync, 0, begin_phase);
}

void sync_begin(struct sync *sync)
{
    sync->begun = true;
    sync->previous_version = mem_strdup(sync->fleet->weights->version);
    if (!confirm_topology(&sync->confirmation, sync, enrol))
        enrol(sync);
}

void sync_give_up(struct sync *sync, const char *kind, const char *why)
{
    struct error cause;
    error_set(&cause, "the sender gave up: %s", why);
    enum sync_phase phase = sync->machine.phase;
    if (phase >= PHASE_COMMIT || (!sync->group_count && (phase > PHASE_TRANSFER || sync->machine.moved)))
        return;
    sync_fail(sync, "%s", cause.text);
    for (size_t i = 0; phase >= PHASE_JOIN && i < sync->group_count; i++) {
        if (kind && phase != PHASE_JOIN && strcmp(kind, sync->groups[i].kind) != 0)
            continue;
        sync->groups[i].disowned = true;
        transfer_fail_group(sync, &sync->groups[i], cause.text);
    }
    if (phase == PHASE_DRAIN)
        sync_end_phase(sync);
}

void sync_abandon(struct sync *sync)
{
    if (sync->begun && sync->purpose != PURPOSE_PLAN && !sync->abandoned)
        fleet_journal(sync->fleet, NULL, NULL);
    sync->abandoned = true;
    confirm_cancel(&sync->confirmation);
    source_cancel(&sync->look);
    timer_stop(&sync->timer);
    timer_stop(&sync->heartbeat);
    timer_stop(&sync->grace);
    FOR_EACH_PARTICIPANT (participant, sync) {
        prober_cancel(&participant->probe);
        sequence_stop(&participant->sequence);
    }
}

void sync_free(struct sync *sync)
{
    FOR_EACH_PARTICIPANT (participant, sync)
        free(participant->error);
    sync_request_free(&sync->request);
    manifest_free(&sync->manifest);
    buf_free(&sync->phases);
    void *owned[] = {sync->participants, sync->machine.members, sync->previous_version,
                     sync->error,        sync->marker_error,    sync};
    for (size_t i = 0; i < COUNT_OF(owned); i++)
        free(owned[i]);
}
