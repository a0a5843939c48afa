/* Runs recorded lengths through the daemon's own scheduler and the engine model, in simulated time. */
#pragma once

#include "scheduler/policies.h"
#include "sim/offline/input.h"

enum cutting { CUT_BY_ABORT, CUT_BY_CHUNK, CUT_NEVER };

struct trainer {
    uint64_t train_ns;
    uint64_t transfer_ns; /* of one round of a sync, however many replicas are in it */
    uint32_t look_ahead;  /* waves that are out beyond the one that is trained on next */
    uint32_t steps;       /* that are measured */
    unsigned modes;       /* a bit for each enum sync_mode in the table */
};

struct replay_options {
    const struct hardware *fleet;
    size_t replica_count;
    int cutting;
    bool shares_prompts;    /* siblings on one replica compute and store their prompt once */
    uint64_t round_trip_ns; /* of a call to an engine */
    uint64_t arrival_ns;    /* from a wave's first request to its last */
    uint64_t poll_ns;       /* 0 for engines without metrics */
    uint64_t tool_ns;       /* between two turns of a conversation */
};

struct wave_outcome {
    double seconds, calls, preemptions, prefilled_tokens, generated_tokens;
    double idle_seconds; /* of the mean replica */
};

void outcome_add(struct wave_outcome *into, const struct wave_outcome *from, double weight);

/* Sends each group to one replica, in turn, as prefix-affinity routers and sharded trainers do. */
extern const struct policy policy_pinned_groups;

/*
 * Runs the waves one after another, with one history, and fills an outcome for each. A `shuffle` other than 0 seeds
 * another order of arrival. Trace records are appended to `records`, unless it is NULL.
 */
void replay_run(const struct input *input, const struct replay_options *options, const struct policy *policy,
                uint64_t shuffle, struct wave_outcome *outcomes, struct buf *records);

/* The longest conversation alone, or all the work spread perfectly, for turns [first, end). Not always attainable. */
double replay_lower_bound(const struct input *input, size_t first, size_t end, const struct replay_options *options);
