/* state.json in the state folder: the fleet's version, what each engine holds, and the last wave's number. */
#pragma once

#include "engines/fleet.h"

#define FLEET_STATE_FORMAT 1

/* Takes the folder's lock and applies what was saved. It writes nothing. */
bool fleet_state_open(struct fleet *fleet, const char *state_dir, struct error *error);

/* Saves for the last time, and marks the stop as clean. */
void fleet_state_close(struct fleet *fleet);
