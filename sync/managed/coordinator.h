/* Owns the syncs: a caller's, plans, and those that catch an engine up. One transfer runs at a time. */
#pragma once

#include "engines/fleet.h"
#include "sync/managed/machine.h"
#include "sync/managed/request.h"
#include "trace/record.h"

struct sync;

/* What a drain does when its time is up. */
enum escalation { ESCALATE_CANCEL_SYNC, ESCALATE_CARRY, ESCALATE_ABORT_REQUESTS };

/* The name of each, and NULL past the last. */
const char *escalation_name(int escalation);

struct sync_options {
    uint64_t drain_timeout_ns, phase_timeout_ns;
    int escalation, catch_up;
    uint32_t max_staleness; /* 0 for no limit */
};

struct sync_events {
    /* Names the requests that a drain is waiting for, or ends them with an error. */
    void (*name_holdouts)(void *arg, struct buf *out);
    void (*end_holdouts)(void *arg, const char *why);

    /* The calls on the engines that are `updating` have stopped where they were; and go on under `version`. */
    void (*frozen)(void *arg);
    void (*thawed)(void *arg, const struct engine *engine, const char *version);

    /* Of a caller's sync: one JSON object. */
    void (*announce)(void *arg, struct str event);

    /* Of any but a plan. The sync is freed when this returns. */
    void (*done)(void *arg, const struct sync *sync, enum sync_outcome outcome, const struct sync_record *record);

    /* `sync->error` is NULL if there is one. Likewise freed. */
    void (*planned)(void *arg, const struct sync *sync);
};

enum sync_purpose { PURPOSE_SYNC, PURPOSE_PLAN, PURPOSE_CATCH_UP };

/* Callers may read this. */
struct coordinator {
    struct fleet *fleet;
    struct sync_options options;
    const struct sync_events *events;
    void *arg;

    struct sync *sync; /* a caller's; it waits for `catch_up` to end, as plans do */
    struct sync *catch_up;
    struct list plans;
    uint32_t suspended; /* by others who are changing weights: nothing is caught up meanwhile */

    struct manifest manifest; /* of the last collective that committed */
    char *missing_path;       /* The last sync was refused because this was not there. It may be NULL. */
    struct worker *disk;      /* for checkpoints, whose file system may hang */
    struct timer timer;
    uint64_t backoff_ns, catch_up_due_ns;
};

void coordinator_init(struct coordinator *coordinator, struct fleet *fleet, const struct sync_options *options,
                      const struct sync_events *events, void *arg);

/* Drops every sync, without a word, when the daemon stops. Engines that they had reached stay in doubt. */
void coordinator_abandon(struct coordinator *coordinator);

/* After the fleet has been freed, since its worker may still hold a step of a sync. */
void coordinator_free(struct coordinator *coordinator);

/* Takes over the order and the manifest. There must be no other caller's sync. No event comes before it returns. */
struct sync *coordinator_start(struct coordinator *coordinator, enum sync_purpose purpose, struct sync_request request,
                               struct manifest manifest);

/* Call it whenever a request has ended or a replica has changed: a drain may be over. */
void coordinator_poke(struct coordinator *coordinator);

/* For the driver: the sync is over, and is about to be freed. */
void coordinator_forget(struct coordinator *coordinator, const struct sync *sync, enum sync_outcome outcome);
