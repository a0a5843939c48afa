#include "dispatch/request/timeouts.h"

#include "base/log.h"

#define LEAVERS_TO_WARN 8
#define LEAST_TOLERANCE_NS (50 * MILLISECOND)
#define HOLDS_PER_TIMEOUT                                                                                        \
    2                   /* A turn is held back for so small a part of a timeout that the rest is left to run it. \
                         */
#define QUEUE_CHECKS 20 /* The queue is checked at most so often in each TAILGATE_QUEUE_TIMEOUT. */

void timeouts_arm(struct request *request)
{
    struct daemon *daemon = request->daemon;
    request->has_queue_timeout = true;
    uint64_t timeout_ns = daemon->options.trainer.queue_timeout_ns;
    if (!timeout_ns || daemon->queue_timer.due_ns)
        return;
    timer_after(&daemon->queue_timer, timeout_ns);
    sched_limit_withholding(daemon->sched, timeout_ns / HOLDS_PER_TIMEOUT);
}

/* Whether the policy has held the request back for a part of its time that may have decided a timeout. */
static bool was_withheld(const struct request *request, uint64_t age_ns)
{
    for (uint32_t i = 0; i < request->sample_count; i++)
        if (request->samples[i].job.state == JOB_WITHHELD || request->samples[i].job.withheld_ns > age_ns / 4)
            return true;
    return false;
}

/* Clients that came together and were cancelled together have one age too, so it takes departures at several times. */
void timeouts_note_departure(const struct request *request)
{
    struct departures *seen = &request->daemon->departures;
    uint64_t now = clock_now(), age = now - request->arrived_ns;
    uint64_t tolerance = MAX(age / 50, LEAST_TOLERANCE_NS);
    if (age < 4 * tolerance)
        return;
    bool withheld = was_withheld(request, age);
    if (withheld && !seen->withheld++)
        log_warn(
            "the client of %s left after %.1f s, and tailgate had held that turn back to keep other episodes' "
            "contexts cached. If the client timed out, raise its timeout or set TAILGATE_EPISODE_HOLD well below it",
            request->id, ns_to_seconds(age));
    if (!seen->votes) {
        seen->age_ns = age;
        seen->first_ns = now;
    }
    if (MAX(age, seen->age_ns) - MIN(age, seen->age_ns) > tolerance) {
        seen->votes--;
        return;
    }
    seen->votes = MIN(seen->votes + 1, 2 * LEAVERS_TO_WARN);
    bool told = MAX(age, seen->warned_age_ns) - MIN(age, seen->warned_age_ns) <= 2 * tolerance;
    if (seen->votes < LEAVERS_TO_WARN || now - seen->first_ns < 3 * tolerance)
        return;
    if (withheld)
        sched_limit_withholding(request->daemon->sched, age / HOLDS_PER_TIMEOUT);
    if (told)
        return;
    seen->warned_age_ns = age;
    log_warn("clients keep leaving %.1f s after they ask, which looks like their timeout. It counts the time in "
             "tailgate's queue, and each retry draws the sample again, which favours short ones: raise the timeout, "
             "or set TAILGATE_QUEUE_TIMEOUT well below it",
             ns_to_seconds(age));
}

static bool has_begun(const struct request *request)
{
    for (uint32_t i = 0; i < request->sample_count; i++)
        if (request->samples[i].job.first_sent_ns || request->samples[i].index != i)
            return true;
    return false;
}

/*
 * Only a request of which nothing has been drawn is turned away, so its retry biases nothing. The answer is text
 * because SkyRL tries again after that, and raises on JSON.
 */
void timeouts_turn_away(void *arg)
{
    struct daemon *daemon = arg;
    uint64_t timeout_ns = daemon->options.trainer.queue_timeout_ns, now = clock_now();
    const struct delivery delivery = {
        503, STR("Content-Type: text/plain; charset=utf-8\r\nRetry-After: 1\r\n"),
        STR("tailgate did not start this request within TAILGATE_QUEUE_TIMEOUT. Nothing was drawn: send it again.\n"),
        NULL};
    LIST_FOR_EACH (request, &daemon->requests, struct request, link) {
        uint64_t due_ns = request->arrived_ns + timeout_ns;
        if (due_ns > now) {
            timer_at(&daemon->queue_timer, MAX(due_ns, now + timeout_ns / QUEUE_CHECKS));
            return;
        }
        if (request->has_queue_timeout && !has_begun(request)) {
            daemon->counters.queue_timeouts++;
            sample_end(request_first_live(request), FINISH_ERROR, (struct tally){0}, delivery);
        }
    }
}
