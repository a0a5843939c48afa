/* Looks up host names off the loop, on a small pool of threads that the whole process shares. */
#pragma once

#include "net/loop.h"
#include "net/url.h"

struct lookup;

/* If no address was found, `error` says why. Otherwise its text is empty. */
typedef void lookup_done_fn(void *arg, const struct addresses *found, const struct error *error);

/* *handle names the lookup until `done` is called, which is always later and from the loop. */
void lookup_start(struct lookup **handle, struct event_base *base, const struct endpoint *endpoint,
                  lookup_done_fn *done, void *arg);

/* Never waits. `done` will not be called. Sets *handle to NULL, and does nothing if it is NULL already. */
void lookup_cancel(struct lookup **handle);
