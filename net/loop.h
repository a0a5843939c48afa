/* The event loop, its clock and its timers. */
#pragma once

#include "base/util.h"

#include <event2/event.h>
#include <event2/event_struct.h>

/* Also ignores SIGPIPE and raises the descriptor limit. `precise` buys timers finer than 1 ms with a system call. */
struct event_base *loop_new(bool precise);

/* Gives monotonic nanoseconds, and never 0. */
uint64_t clock_now(void);

/* The Unix time, in seconds, of a reading of clock_now(). */
double clock_to_unix(uint64_t now_ns);

struct timer {
    struct event event;
    void (*fire)(void *arg);
    void *arg;
    uint64_t due_ns; /* This is 0 unless it is set for a time. */
};

void timer_init(struct timer *timer, struct event_base *base, void (*fire)(void *arg), void *arg);

/* Each of these replaces the earlier setting. A timer never fires early. */
void timer_at(struct timer *timer, uint64_t due_ns);
void timer_after(struct timer *timer, uint64_t delay_ns);

/* Fires after the events that are already due in this turn of the loop. */
void timer_soon(struct timer *timer);
void timer_stop(struct timer *timer);
