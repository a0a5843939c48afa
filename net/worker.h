/*
 * A thread for work that can block. Its tasks run one at a time, in order, and each reports back on the loop.
 *
 * A task owns a `job`: memory on the heap that holds the input and the output of its work. The work touches nothing
 * else that the loop may change or free, so the task's owner may cancel it and go away at any moment.
 */
#pragma once

#include "net/loop.h"

struct worker;
struct task;

/* Any of the functions may be NULL. */
struct task_type {
    void (*work)(void *job);              /* This runs on the worker's thread. */
    void (*done)(void *owner, void *job); /* This then runs on the loop, unless the task was cancelled. */
    void (*free)(void *job);              /* This runs last, on the loop, whether the task was done or cancelled. */
    bool done_keeps_job;                  /* `done` takes the job back, so only a cancelled task frees it. */
};

struct worker *worker_new(struct event_base *base);

/* Waits for every task, and reports each as usual. Not to be called from a `done` of this worker. */
void worker_free(struct worker *worker);

/* Hands `job` to a new task. *handle names the task until `done` is called; pass NULL if it is never cancelled. */
void task_start(struct task **handle, struct worker *worker, const struct task_type *type, void *job, void *owner);

/*
 * Sets *handle to NULL, and does nothing if it is NULL already. `done` will not be called. Work that has not begun is
 * skipped and its job is freed at once. Work that has begun runs to its end, and its job is freed then.
 */
void task_cancel(struct task **handle);
