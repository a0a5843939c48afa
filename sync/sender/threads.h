/* What the sender's threads share. The daemon's clock and workers need libevent, which trainers do not load. */
#pragma once

#include "base/util.h"

#include <pthread.h>

uint64_t monotonic_ns(void);

/* The thread takes no signal: those are the host program's, and SIGPIPE and SIGXFSZ become plain errors. */
bool thread_start(pthread_t *thread, void *(*run)(void *), void *arg, struct error *error);

/* Waits on `changed`, with `lock` held. False once `deadline_ns` has come. */
bool thread_wait_until(pthread_cond_t *changed, pthread_mutex_t *lock, uint64_t deadline_ns);

/* One step of polling something that cannot be waited on. *rounds starts at 0, and the steps grow with it. */
void thread_back_off(unsigned *rounds);
