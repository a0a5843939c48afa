/* The samples that are being waited for: during a drain those that hold it up, and otherwise all. `arg` is the daemon.
 */
#pragma once

#include "dispatch/request/request.h"

#define OLDEST_LISTED 5

/* Finds the oldest of them that run, and returns how many it found. */
size_t holdouts_find_oldest(const struct daemon *daemon, const struct sample *found[OLDEST_LISTED]);

/* Says in words what the running requests, or else the queue, are waiting for. */
void holdouts_explain(void *arg, struct buf *out);

/* Ends each sample that holds up the drain with an error. */
void holdouts_fail(void *arg, const char *why);
