#include "dispatch/request/holdouts.h"

#include "dispatch/request/call.h"
#include "net/limits.h"

size_t holdouts_find_oldest(const struct daemon *daemon, const struct sample *found[OLDEST_LISTED])
{
    size_t count = 0;
    LIST_FOR_EACH (request, &daemon->requests, struct request, link) {
        for (uint32_t i = 0; i < request->sample_count && count < OLDEST_LISTED; i++)
            if (request->samples[i].call &&
                (!daemon->sched->gate.closed || gate_is_holdout(&daemon->sched->gate, &request->samples[i].job)))
                found[count++] = &request->samples[i];
        if (count == OLDEST_LISTED || count == daemon->sched->running)
            break;
    }
    return count;
}

void holdouts_explain(void *arg, struct buf *out)
{
    const struct daemon *daemon = arg;
    const struct sched *sched = daemon->sched;
    if (sched->placing_held && sched->queued) {
        buf_printf(out, "%u requests wait for clients to read their replies, which exceed TAILGATE_MAX_MEMORY: %s",
                   sched->queued, usage.spill_problem ? usage.spill_problem : "they cannot be spilled");
        return;
    }
    for (int route = 0; route < LANE_COUNT; route++) {
        const struct lane *lane = &sched->lanes[route];
        if (lane->queue.by_age.count && !lane->usable) {
            buf_printf(out, "%zu requests have no usable replica: ", lane->queue.by_age.count);
            fleet_explain(daemon->fleet, (enum route)route, out);
            return;
        }
    }
    const struct sample *oldest[OLDEST_LISTED];
    if (!holdouts_find_oldest(daemon, oldest)) {
        buf_add_text(out, sched->queued ? "the replicas are pushing back, or are being probed"
                                        : "nothing is queued or running");
        return;
    }
    const struct job *job = &oldest[0]->job;
    const struct rank_state *rank = oldest[0]->call->rank;
    buf_printf(out, "%u requests run and %u wait for room; the oldest is %s of group %s, on %s (%s) for %.1f s",
               sched->running, sched->queued - sched->withheld, oldest[0]->request->id, job->group->name, rank->name,
               rank_state_name(rank), ns_to_seconds(clock_now() - job->sent_ns));
    if (sched->withheld) {
        buf_printf(out, "; %u turns are held back because ", sched->withheld);
        sched->policy->explain_withholding(sched, clock_now(), out);
    }
}

/* An ending may free its request, so the walk goes on from the last one that had no holdout. */
void holdouts_fail(void *arg, const char *why)
{
    struct daemon *daemon = arg;
    uint32_t index = 0;
    for (struct request *request = LIST_FIRST_OF(&daemon->requests, struct request, link), *done = NULL; request;) {
        while (index < request->sample_count && !gate_is_holdout(&daemon->sched->gate, &request->samples[index].job))
            index++;
        if (index < request->sample_count)
            sample_fail(&request->samples[index], 503, "sync_deadline", why);
        else
            done = request;
        struct request *next =
            done ? LIST_AFTER(done, struct request, link) : LIST_FIRST_OF(&daemon->requests, struct request, link);
        index = next == request ? index : 0;
        request = next;
    }
}
