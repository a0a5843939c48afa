#include "sync/sender/threads.h"

#include <signal.h>
#include <string.h>
#include <time.h>

uint64_t monotonic_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

bool thread_start(pthread_t *thread, void *(*run)(void *), void *arg, struct error *error)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(thread, NULL, run, arg);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return !failure || FAIL(error, "cannot start a thread: %s", strerror(failure));
}

bool thread_wait_until(pthread_cond_t *changed, pthread_mutex_t *lock, uint64_t deadline_ns)
{
    struct timespec deadline = {(time_t)(deadline_ns / SECOND), (long)(deadline_ns % SECOND)};
    return pthread_cond_clockwait(changed, lock, CLOCK_MONOTONIC, &deadline) == 0;
}

void thread_back_off(unsigned *rounds)
{
    if (++*rounds > 50) /* no sched_yield() before that: on a busy host it costs a whole time slice */
        nanosleep(&(struct timespec){.tv_nsec = *rounds < 2000 ? 20000 : 1000000}, NULL);
}
