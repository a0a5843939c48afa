/* The driver for /tailgate/v1/sync. It owns the syncs: a caller's, plans, and those that catch an engine up. */
#pragma once

#include "sync/managed/sync.h"

void coordinator_init(struct coordinator *coordinator, struct updater *updater, const struct sync_events *events,
                      void *arg);

/* Drops every sync, without a word, when the daemon stops. Engines that they had reached stay in doubt. */
void coordinator_abandon(struct coordinator *coordinator);

/*
 * Takes over the request and the manifest. There must be no other caller's sync. No event comes before this returns.
 * One transfer runs at a time, so the sync waits for a catch-up that is running.
 */
struct sync *coordinator_start(struct coordinator *coordinator, enum sync_purpose purpose, struct sync_request request,
                               struct manifest manifest);

/* Call it whenever a request has ended or the fleet has changed: a drain may be over. */
void coordinator_poke(struct coordinator *coordinator);
