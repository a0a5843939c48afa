/* A thread for work that can block. Tasks run one at a time, in order, and each reports back on the loop. */
#pragma once

#include "net/loop.h"

struct worker;

struct worker *worker_new(struct event_base *base);

/* Waits for every task and calls its `done`. Not to be called from a `done` of this worker. */
void worker_free(struct worker *worker);

/*
 * `work` runs on the worker's thread, then `done` on the loop's. Either may be NULL. From this call until `done`, the
 * loop must not read what `work` writes, nor write or free what it reads. A task whose owner can go away meanwhile
 * therefore owns copies of its input.
 */
void worker_run(struct worker *worker, void (*work)(void *arg), void (*done)(void *arg), void *arg);
