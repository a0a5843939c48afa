/* POST /tailgate/v1/sync, and the routes under it. A sync does not depend on its callers: it goes on if they leave. */
#pragma once

#include "dispatch/routes/route.h"

extern const struct sync_events sync_route_events;

/* Writes the reply for an update that has ended, of either driver, to `daemon->last_sync`. */
void sync_route_keep_reply(struct daemon *daemon, const struct update_report *report);

/* Tells the callers of a running sync that it will not finish. */
void sync_route_abandon(struct daemon *daemon);
