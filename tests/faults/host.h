/* The simulated clock, and the life of the daemon's process. */
#pragma once

#include "tests/faults/world.h"

void later(uint64_t delay_ns, void (*act)(void *arg), void *arg);

/* Moves the clock to the next event, and lets it happen. */
void host_step(void);

void host_kill_daemon(void);
void host_check_no_timers(void);
void host_reset(void);
