/* Takes one sync from phase to phase, as its machine says. */
#pragma once

#include "sync/managed/sync.h"

/* Takes over the request and the manifest. The caller sets `finished`, after which the sync frees itself. */
struct sync *sync_new(struct coordinator *coordinator, enum sync_purpose purpose, struct sync_request request,
                      struct manifest manifest);
void sync_begin(struct sync *sync);

/* Its drain may be over. */
void sync_poke(struct sync *sync);

/* Stops the sync where it is. */
void sync_free(struct sync *sync);

/* Whether the engine is fenced only because it lacks the version, or because it tried a bad checkpoint for others. */
bool sync_would_catch_up(const struct engine *engine);
