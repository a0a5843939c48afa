/* Writes state.json in the state folder: the fleet's version, what each engine holds, and the last wave's number. */
#pragma once

#include "engines/fleet.h"

#define FLEET_STATE_FORMAT 1

/* Writes and syncs the file off the loop. A failure is logged, and shown in the status. */
void fleet_save(struct fleet *fleet);

/*
 * While the daemon runs, the file holds a wave number well beyond the last, so that none is used again after a crash.
 * This moves that on when it is due.
 */
void fleet_reserve_waves(struct fleet *fleet);

/*
 * Saves a change that a restart must not miss: if the file cannot be written, the next start doubts every engine.
 * One caller waits at a time. A NULL `done` ends the wait, and saves nothing.
 */
void fleet_journal(struct fleet *fleet, void (*done)(void *arg), void *arg);

/* Whether the file has missed such a change. The folder's lock file records that. */
bool fleet_state_is_outdated(int lock_fd);
