#include "sync/managed/confirm.h"

#include "base/log.h"
#include "sync/managed/sync.h"

#define RETRY_NS (250 * MILLISECOND)

static bool is_checked(const struct participant *participant)
{
    return participant->engine->worker && sync_member_is_sound(member_of(participant));
}

static const char *outage(const struct discovery *discovery, bool answered)
{
    return discovery->outage ? discovery->outage : answered ? NULL : "discovery did not answer in time";
}

/* Catching up concerns only engines that are there, so it minds no other. */
static bool is_pinned(const struct sync *sync, bool answered, struct error *why_not)
{
    const struct fleet *fleet = sync->fleet;
    const struct discovery *discovery = fleet->discovery;
    if (outage(discovery, answered))
        return FAIL(why_not, "%s", outage(discovery, answered));
    if (sync->purpose == PURPOSE_CATCH_UP)
        return true;
    if (discovery->complaint)
        return FAIL(why_not, "%s", discovery->complaint);
    FOR_EACH_ENGINE (engine, fleet)
        if (discovery_doubt(engine) && !engine->retired && engine->health != HEALTH_DEAD)
            return FAIL(why_not, "%s: %s", engine->url, discovery_doubt(engine));
    return discovery->steady || FAIL(why_not, "the list of workers keeps changing");
}

/* An outage or a failed probe may pass. Another identity will not, nor will an absence from two lists in a row. */
static bool may_yet_be_confirmed(const struct sync *sync)
{
    const struct discovery *discovery = sync->fleet->discovery;
    bool pending = discovery->outage;
    FOR_EACH_PARTICIPANT (participant, sync) {
        enum standing standing = is_checked(participant) ? participant->engine->worker->standing : STANDING_LISTED;
        pending |= standing == STANDING_UNPROBED || (standing == STANDING_UNLISTED && !discovery->steady);
    }
    return pending && !sync->machine.aborted;
}

static void judge_members(struct sync *sync, bool answered)
{
    const char *failure = outage(sync->fleet->discovery, answered);
    FOR_EACH_PARTICIPANT (participant, sync) {
        const char *doubt = failure ? failure : discovery_doubt(participant->engine);
        if (!doubt || !is_checked(participant))
            continue;
        sync_blame(participant, doubt);
        sync_fail(sync, "%s: %s", participant->engine->url, participant->enrolment.error);
        if (!sync->machine.aborted)
            member_of(participant)->result = MEMBER_FAILED;
    }
}

static void decide(void *arg)
{
    struct confirmation *confirmation = arg;
    struct sync *sync = confirmation->sync;
    bool answered = confirmation->answered;
    void (*pinned)(struct sync *) = confirmation->pinned;
    struct error why_not;
    confirm_cancel(confirmation);
    if (!pinned) {
        judge_members(sync, answered);
        sync_end_phase(sync);
        return;
    }
    if (!is_pinned(sync, answered, &why_not))
        sync_fail(sync, "Dynamo's topology could not be pinned: %s", why_not.text);
    pinned(sync);
}

static void on_listed(void *arg)
{
    struct confirmation *confirmation = arg;
    const struct sync *sync = confirmation->sync;
    struct error ignored;
    confirmation->answered = true;
    bool again = confirmation->pinned
                     ? !is_pinned(sync, true, &ignored) && !sync->machine.aborted && sync->purpose != PURPOSE_CATCH_UP
                     : may_yet_be_confirmed(sync);
    if (again)
        timer_after(&confirmation->retry, MIN(RETRY_NS, sync->fleet->options.poll_interval_ns));
    else
        decide(confirmation);
}

static void ask(void *arg)
{
    struct confirmation *confirmation = arg;
    discovery_await(&confirmation->waiter, confirmation->sync->fleet->discovery, on_listed, confirmation);
}

static void begin(struct confirmation *confirmation, struct sync *sync, void (*pinned)(struct sync *sync))
{
    *confirmation = (struct confirmation){
        .sync = sync, .pinned = pinned, .phases_then = sync->update.phases.count, .waiting = true};
    timer_init(&confirmation->retry, sync->fleet->base, ask, confirmation);
    timer_init(&confirmation->deadline, sync->fleet->base, decide, confirmation);
    timer_after(&confirmation->deadline, sync->fleet->options.dynamo.timeout_ns);
    ask(confirmation);
}

bool confirm_topology(struct confirmation *confirmation, struct sync *sync, void (*pinned)(struct sync *sync))
{
    if (sync->fleet->discovery)
        begin(confirmation, sync, pinned);
    return confirmation->waiting;
}

static void leave_out_the_doubted(struct sync *sync)
{
    FOR_EACH_PARTICIPANT (participant, sync) {
        if (is_due(participant) && discovery_doubt(participant->engine)) {
            sync_blame(participant, discovery_doubt(participant->engine));
            member_of(participant)->result = MEMBER_ABSENT;
        }
    }
}

static void explain_lost_joins(const struct sync *sync)
{
    FOR_EACH_PARTICIPANT (participant, sync)
        if (member_of(participant)->result == MEMBER_UNKNOWN &&
            participant->engine->capabilities.kind->sync->lost_join_text)
            log_warn("%s: %s", participant->engine->url, participant->engine->capabilities.kind->sync->lost_join_text);
}

bool confirm_members(struct confirmation *confirmation, struct sync *sync)
{
    enum sync_phase phase = sync->machine.phase;
    if (!sync->fleet->discovery || confirmation->waiting)
        return confirmation->waiting;
    if (phase == PHASE_CHECK)
        leave_out_the_doubted(sync);
    else if (phase == PHASE_JOIN && sync->machine.aborted)
        explain_lost_joins(sync);
    bool mutation_follows = phase >= PHASE_JOURNAL && phase < PHASE_RESUME && !sync->machine.aborted, any = false;
    FOR_EACH_PARTICIPANT (participant, sync)
        any |= is_checked(participant);
    if (any && mutation_follows && confirmation->phases_then != sync->update.phases.count)
        begin(confirmation, sync, NULL);
    return confirmation->waiting;
}

void confirm_cancel(struct confirmation *confirmation)
{
    if (!confirmation->waiting)
        return;
    confirmation->waiting = false;
    discovery_cancel(&confirmation->waiter);
    timer_stop(&confirmation->retry);
    timer_stop(&confirmation->deadline);
}
