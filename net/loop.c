#include "net/loop.h"

#include "base/log.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <time.h>

struct event_base *loop_new(bool precise)
{
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
    struct event_config *config = event_config_new();
    event_config_set_flag(config, EVENT_BASE_FLAG_NOLOCK | (precise ? EVENT_BASE_FLAG_PRECISE_TIMER : 0));
    struct event_base *base = event_base_new_with_config(config);
    event_config_free(config);
    if (!base) {
        log_error("cannot create an event loop");
        abort();
    }
    return base;
}

static uint64_t read_clock(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

uint64_t clock_now(void)
{
    return read_clock(CLOCK_MONOTONIC);
}

double clock_to_unix(uint64_t now_ns)
{
    /* Taken once, so that a step of the wall clock cannot reorder the records of one process. */
    static uint64_t offset_ns;
    if (!offset_ns)
        offset_ns = read_clock(CLOCK_REALTIME) - clock_now();
    return ns_to_seconds(now_ns + offset_ns);
}

static void arm(struct timer *timer, uint64_t delay_ns)
{
    uint64_t micros = (delay_ns + 999) / 1000;
    event_add(&timer->event, &(struct timeval){(time_t)(micros / 1000000), (suseconds_t)(micros % 1000000)});
}

static void on_timer(evutil_socket_t fd, short what, void *arg)
{
    (void)fd, (void)what;
    struct timer *timer = arg;
    uint64_t now = timer->due_ns ? clock_now() : 0;
    if (now < timer->due_ns) { /* libevent's own clock is coarse. */
        arm(timer, timer->due_ns - now);
        return;
    }
    timer->due_ns = 0;
    timer->fire(timer->arg);
}

void timer_init(struct timer *timer, struct event_base *base, void (*fire)(void *arg), void *arg)
{
    *timer = (struct timer){.fire = fire, .arg = arg};
    event_assign(&timer->event, base, -1, 0, on_timer, timer);
}

void timer_at(struct timer *timer, uint64_t due_ns)
{
    uint64_t now = clock_now();
    timer_after(timer, due_ns > now ? due_ns - now : 0);
}

void timer_after(struct timer *timer, uint64_t delay_ns)
{
    timer->due_ns = clock_now() + delay_ns;
    arm(timer, delay_ns);
}

void timer_soon(struct timer *timer)
{
    if (timer->due_ns)
        timer_stop(timer);
    event_active(&timer->event, EV_TIMEOUT, 0);
}

void timer_stop(struct timer *timer)
{
    timer->due_ns = 0;
    event_del(&timer->event);
}
