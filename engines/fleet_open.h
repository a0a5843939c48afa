/* Makes the fleet from its settings and from the state file that the last daemon left. */
#pragma once

#include "engines/fleet.h"

/* Locks the state folder, and writes nothing to it. The scheduler's waves go on from the saved number. */
struct fleet *fleet_new(struct event_base *base, struct sched *sched, const struct fleet_options *options,
                        const char *state_dir, const struct fleet_events *events, void *arg, struct error *error);

/* With `save`, it first saves the state as that of a clean stop. */
void fleet_free(struct fleet *fleet, bool save);
