/* Makes engines, and brings them into the fleet. Each `entry` is a URL with its options, and has been checked. */
#pragma once

#include "engines/fleet.h"

/* An engine that is there already takes the options, and is no longer drained. One that has left comes back. */
struct engine *fleet_add(struct fleet *fleet, struct str entry);

/* Takes new options for the same URL. They are in force from the next probe. */
void engine_configure(struct engine *engine, struct str entry);

/* The engine is not in the fleet: it has no replica, and is not probed. */
struct engine *engine_new(struct fleet *fleet, struct str entry);

/* It must not be probed. One that has replicas is freed only with its fleet, since they live as long as the scheduler.
 */
void engine_free(struct engine *engine);

/* Adds the engines of TAILGATE_ENGINES, or one of them. They are not judged, since the state file has yet to be read.
 */
void fleet_add_configured(struct fleet *fleet, const char *only_url);
