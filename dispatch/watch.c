#include "dispatch/watch.h"

#include "base/hash.h"
#include "base/log.h"
#include "dispatch/routes/routes.h"

#include <stdlib.h>

#define SALT_EVERY 32 /* requests; finding the salt takes a pass over the body */
#define LEAVERS_TO_WARN 8
#define LEAST_TOLERANCE_NS (50 * MILLISECOND)
#define QUEUE_CHECKS 20 /* in each TAILGATE_QUEUE_TIMEOUT */

static void warn_of_cache(struct watch *watch, const char *what)
{
    if (!watch->warned_of_cache)
        log_warn("the weights changed, the trainer did not flush the prefix cache, and %s: prefixes that the old "
                 "weights computed may be used again",
                 what);
    watch->warned_of_cache = true;
}

/* An episode keeps the salt that it began with, so an old salt proves nothing until the version is over. */
void watch_weights_changed(struct watch *watch, bool flushed)
{
    if (watch->cache_is_old && watch->requests_on_version && !watch->salt_changed)
        warn_of_cache(watch, "cache_salt stayed the same");
    watch->cache_is_old = !flushed && (watch->requests_on_version || watch->cache_is_old);
    watch->earlier_salt = watch->salt;
    watch->requests_on_version = 0;
    watch->salt_changed = false;
}

void watch_flushed(struct watch *watch)
{
    watch->cache_is_old = false;
}

static void look_at_salt(struct watch *watch, const struct body *body)
{
    struct str root = body_get(body, BODY_ROOT), salt = json_get(root, "cache_salt");
    salt = json_given(salt) ? salt : json_get(root, "extra_key"); /* SGLang's */
    watch->salt = json_given(salt) ? hash_str(salt, 0) : 0;
    watch->salt_changed |= watch->salt != watch->earlier_salt;
    if (watch->cache_is_old && !watch->salt && !watch->earlier_salt)
        warn_of_cache(watch, json_given(json_get(body_get(body, BODY_PARAMS), "cache_salt"))
                                 ? "its cache_salt is inside sampling_params, where engines ignore it"
                                 : "it sends no cache_salt");
}

void watch_arrival(struct request *request)
{
    struct daemon *daemon = request->daemon;
    struct watch *watch = &daemon->watch;
    if (!daemon->sched->gate.closed && watch->requests_on_version++ % SALT_EVERY == 0)
        look_at_salt(watch, &request->body);
    request->has_queue_timeout = true;
    if (daemon->options.trainer.queue_timeout_ns && !watch->queue_timer.due_ns)
        timer_after(&watch->queue_timer, daemon->options.trainer.queue_timeout_ns);
}

/* Clients that came together and were cancelled together have one age too, so it takes departures at several times. */
void watch_departure(const struct request *request)
{
    struct watch *watch = &request->daemon->watch;
    uint64_t now = clock_now(), age = now - request->samples->job.arrived_ns;
    uint64_t tolerance = MAX(age / 50, LEAST_TOLERANCE_NS);
    if (age < 4 * tolerance)
        return;
    if (!watch->leavers) {
        watch->leaving_age_ns = age;
        watch->first_left_ns = now;
    }
    if (MAX(age, watch->leaving_age_ns) - MIN(age, watch->leaving_age_ns) > tolerance) {
        watch->leavers--;
        return;
    }
    watch->leavers = MIN(watch->leavers + 1, 2 * LEAVERS_TO_WARN);
    bool told = MAX(age, watch->steady_age_ns) - MIN(age, watch->steady_age_ns) <= 2 * tolerance;
    if (watch->leavers < LEAVERS_TO_WARN || now - watch->first_left_ns < 3 * tolerance || told)
        return;
    watch->steady_age_ns = age;
    log_warn("clients keep leaving %.1f s after they ask, which looks like their timeout. It counts the time in "
             "tailgate's queue, and each retry draws the sample again, which favours short ones: raise the timeout, "
             "or set TAILGATE_QUEUE_TIMEOUT well below it",
             ns_to_seconds(age));
}

static bool has_begun(const struct request *request)
{
    for (uint32_t i = 0; i < request->sample_count; i++)
        if (request->samples[i].job.first_sent_ns)
            return true;
    return false;
}

/*
 * Only a request of which nothing has been drawn is turned away, so its retry biases nothing. The answer is text
 * because SkyRL tries again after that, and raises on JSON.
 */
static void turn_away_overdue(void *arg)
{
    struct daemon *daemon = arg;
    uint64_t timeout_ns = daemon->options.trainer.queue_timeout_ns, now = clock_now();
    const struct delivery delivery = {
        503, STR("Content-Type: text/plain; charset=utf-8\r\nRetry-After: 1\r\n"),
        STR("tailgate did not start this request within TAILGATE_QUEUE_TIMEOUT. Nothing was drawn: send it again.\n")};
    LIST_FOR_EACH (request, &daemon->requests, struct request, link) {
        uint64_t due_ns = request->samples->job.arrived_ns + timeout_ns;
        if (due_ns > now) {
            timer_at(&daemon->watch.queue_timer, MAX(due_ns, now + timeout_ns / QUEUE_CHECKS));
            return;
        }
        if (request->has_queue_timeout && !has_begun(request)) {
            daemon->counters.queue_timeouts++;
            sample_end(request_first_live(request),
                       &(struct sample_ending){.finish = FINISH_ERROR, .delivery = delivery});
        }
    }
}

void watch_init(struct daemon *daemon)
{
    timer_init(&daemon->watch.queue_timer, daemon->base, turn_away_overdue, daemon);
}

void watch_free(struct watch *watch)
{
    timer_stop(&watch->queue_timer);
}
