/* Runs a sync: carries out each phase of the machine on the scheduler's gate, the engines and the state file. */
#pragma once

#include "engines/fleet.h"
#include "engines/prober.h"
#include "sync/machine.h"
#include "trace/record.h"

struct sync_options {
    uint64_t drain_timeout_ns, phase_timeout_ns;
};

struct sync_events {
    /* Names the requests that a drain is waiting for. */
    void (*name_holdouts)(void *arg, struct buf *out);

    /* Admission has reopened. The sync is freed when this returns. */
    void (*done)(void *arg, enum sync_outcome outcome, const struct sync_record *record);
};

/* Callers may read this. */
struct sync {
    struct fleet *fleet;
    struct sync_options options;
    const struct sync_events *events;
    void *arg;
    struct sync_order order;
    char *previous_version, *error;

    struct sync_machine machine;
    struct participant {
        struct sync *sync;
        struct engine *engine;
        struct probe_waiter probe;
        struct script script;
        struct weights before; /* its flags only */
        bool was_paused;       /* it was asked to, at least */
        char *error;
    } * participants;

    struct timer timer;
    struct sync_phase_record phases[PHASE_DONE];
    size_t phase_count;
    uint64_t began_ns, closed_at_ns;
    bool abandoned;
};

/* Takes over `order`. */
struct sync *sync_start(struct fleet *fleet, const struct sync_options *options, struct sync_order order,
                        const struct sync_events *events, void *arg);

/* Call it whenever a request has ended or a replica has changed: the drain may be over. */
void sync_poke(struct sync *sync);

/* Drops a sync, without a word, when the daemon stops. Engines that it had reached stay in doubt. */
void sync_abandon(struct sync *sync);

/* After the fleet has been freed, since its worker may still hold a step of the sync. */
void sync_free(struct sync *sync);
