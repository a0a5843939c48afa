#include "dispatch/request/timeouts.h"

#include "base/log.h"

#define LEAVERS_TO_WARN 8
#define LEAST_TOLERANCE_NS (50 * MILLISECOND)
#define QUEUE_CHECKS 20 /* The queue is checked at most so often in each TAILGATE_QUEUE_TIMEOUT. */

void timeouts_arm(struct request *request)
{
    struct daemon *daemon = request->daemon;
    request->has_queue_timeout = true;
    if (daemon->options.trainer.queue_timeout_ns && !daemon->queue_timer.due_ns)
        timer_after(&daemon->queue_timer, daemon->options.trainer.queue_timeout_ns);
}

/* Clients that came together and were cancelled together have one age too, so it takes departures at several times. */
void timeouts_note_departure(const struct request *request)
{
    struct departures *seen = &request->daemon->departures;
    uint64_t now = clock_now(), age = now - request->arrived_ns;
    uint64_t tolerance = MAX(age / 50, LEAST_TOLERANCE_NS);
    if (age < 4 * tolerance)
        return;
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
    if (seen->votes < LEAVERS_TO_WARN || now - seen->first_ns < 3 * tolerance || told)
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
