/* Ends a group that was kept after its sync. */
#pragma once

#include "sync/core/updater.h"
#include "sync/managed/request.h"

struct teardown;

/* `problem` is NULL if every engine has left. The teardown is freed when this returns. */
typedef void teardown_done_fn(void *arg, size_t engines, const char *problem);

/* Takes over the request, of which only the extension is read. `done` is called later, from the loop. */
struct teardown *teardown_start(const struct updater *updater, const char *name, struct sync_request request,
                                teardown_done_fn *done, void *arg);

/* `done` will not be called. */
void teardown_free(struct teardown *teardown);
