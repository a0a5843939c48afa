/*
 * Stands in for net/worker.c: a task runs on the simulated clock, in the loop's own thread. A stalled disk holds it
 * back until `world.disk_stuck_until_ns`.
 */
#include "net/worker.h"
#include "tests/faults/world.h"

#include <stdlib.h>

struct task {
    struct link link;
    struct worker *worker;
    struct task_type type;
    void *job, *owner;
    struct task **handle;
    bool begun;
};

struct worker {
    struct list tasks;
    struct timer timer;
};

static void task_end(struct worker *worker, struct task *task)
{
    if (task->handle)
        *task->handle = NULL;
    list_remove(&worker->tasks, &task->link);
    if (task->type.done)
        task->type.done(task->owner, task->job);
    if (task->type.free && !task->type.done_keeps_job)
        task->type.free(task->job);
    free(task);
}

/* The work and its report are two moments, so that a kill can come between them. */
static void on_worker_due(void *arg)
{
    struct worker *worker = arg;
    struct task *task = LIST_FIRST_OF(&worker->tasks, struct task, link);
    if (!task) /* It was cancelled. */
        return;
    if (world.now_ns < world.disk_stuck_until_ns) {
        timer_at(&worker->timer, world.disk_stuck_until_ns);
        return;
    }
    if (task->type.work && !task->begun) {
        task->begun = true;
        task->type.work(task->job);
    } else {
        task_end(worker, task);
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
        task_end(worker, LIST_FIRST_OF(&worker->tasks, struct task, link));
    timer_stop(&worker->timer);
    free(worker);
}

void task_start(struct task **handle, struct worker *worker, const struct task_type *type, void *job, void *owner)
{
    struct task *task = mem_zalloc(sizeof *task);
    *task = (struct task){.worker = worker, .type = *type, .job = job, .owner = owner, .handle = handle};
    if (handle)
        *handle = task;
    list_append(&worker->tasks, &task->link);
    if (worker->tasks.count == 1)
        timer_after(&worker->timer, random_below(3 * MILLISECOND));
}

void task_cancel(struct task **handle)
{
    struct task *task = *handle;
    if (!task)
        return;
    *handle = NULL;
    task->handle = NULL;
    task->type.done = NULL;
    task->type.done_keeps_job = false;
    if (!task->begun)
        task_end(task->worker, task);
}
