/*
 * POST /tailgate/v1/profile. A profile lives as long as its caller waits. Each of its replicas is told of it in
 * the reply to every report until it tells the outcome, and a plugin that stops hearing of it disarms.
 * The daemon never calls a plugin.
 */
#pragma once

#include "dispatch/routes/route.h"

/* Returns the replica of exactly this name, or NULL. */
struct rank_state *plugin_find_replica(const struct fleet *fleet, struct str name);

/* Takes in what a report says of a profile, and adds the member `profile` to its reply. `rank` may be NULL. */
void profile_hear(struct daemon *daemon, const struct rank_state *rank, struct str report, struct buf *reply);

/* Tells the callers of a profile that it will not finish, and frees what the route holds. */
void profile_route_abandon(struct daemon *daemon);
