/*
 * Stands in for net/worker.c: a task runs on the simulated clock, in the loop's own thread. A stalled disk holds it
 * back until `world.disk_stuck_until_ns`.
 */
#include "net/worker.h"
#include "tests/faults/world.h"

#include <stdlib.h>

struct task {
    struct link link;
    void (*work)(void *arg), (*done)(void *arg), *arg;
};

struct worker {
    struct list tasks;
    struct timer timer;
};

static void finish_task(struct worker *worker)
{
    struct task *task = LIST_FIRST_OF(&worker->tasks, struct task, link);
    list_remove(&worker->tasks, &task->link);
    if (task->done)
        task->done(task->arg);
    free(task);
}

/* The work and its report are two moments, so that a kill can come between them. */
static void on_worker_due(void *arg)
{
    struct worker *worker = arg;
    struct task *task = LIST_FIRST_OF(&worker->tasks, struct task, link);
    if (world.now_ns < world.disk_stuck_until_ns) {
        timer_at(&worker->timer, world.disk_stuck_until_ns);
        return;
    }
    if (task->work) {
        task->work(task->arg);
        task->work = NULL;
    } else {
        finish_task(worker);
    }
    if (worker->tasks.count)
        timer_after(&worker->timer, random_below(3 * MILLISECOND));
}

struct worker *worker_new(struct event_base *base)
{
    struct worker *worker = mem_zalloc(sizeof *worker);
    timer_init(&worker->timer, base, on_worker_due, worker);
    return worker;
}

/* Only a daemon that was killed gets here, so no more work is done. */
void worker_free(struct worker *worker)
{
    if (!worker)
        return;
    while (worker->tasks.count)
        finish_task(worker);
    timer_stop(&worker->timer);
    free(worker);
}

void worker_run(struct worker *worker, void (*work)(void *arg), void (*done)(void *arg), void *arg)
{
    struct task *task = mem_zalloc(sizeof *task);
    *task = (struct task){.work = work, .done = done, .arg = arg};
    list_append(&worker->tasks, &task->link);
    if (worker->tasks.count == 1)
        timer_after(&worker->timer, random_below(3 * MILLISECOND));
}
