/* Checks a sync's engines against Dynamo's discovery: one call for a phase, however many engines there are. */
#pragma once

#include "engines/dynamo/discovery.h"

struct sync;

/* This is part of a sync, and is all zeros at first. */
struct confirmation {
    struct sync *sync;
    struct discovery_waiter waiter;
    struct timer retry, deadline;
    void (*pinned)(struct sync *sync); /* This is set while it is the topology that is awaited. */
    size_t phases_then;                /* The sync had ended this many phases at the last check. */
    bool waiting, answered;
};

/*
 * Before the sync takes its participants: waits for two equal lists in a row, in which every worker is accounted for.
 * Then calls `pinned`, after sync_fail() if they did not come. False, and nothing happens, if there is no discovery.
 */
bool confirm_topology(struct confirmation *confirmation, struct sync *sync, void (*pinned)(struct sync *sync));

/*
 * At the end of a phase. True if the phase has to go on until its members are confirmed; sync_end_phase() follows. One
 * that is not confirmed aborts the sync or, if it is too late for that, fails.
 */
bool confirm_members(struct confirmation *confirmation, struct sync *sync);

void confirm_cancel(struct confirmation *confirmation);
