/* A policy only chooses: what goes next, and where. The core keeps the queue, the caps and the health. */
#pragma once

#include "scheduler/replica.h"

enum hint { HINT_NONE, HINT_PREDICTED_TOKENS, HINT_EXACT_TOKENS };

struct placer {
    const char *rule; /* for the trace */

    /* One of ready[0..count), all of which have room. count > 0. */
    struct replica *(*place)(const struct job *job, struct replica *const *ready, size_t count);
};

/* In both, equals take turns. */
extern const struct placer place_fewest_requests, place_fewest_tokens;

#define SIBLINGS_COUNTED 256 /* the latest; keeps the cost flat when thousands share a prompt */

/* Sets `siblings` in each of the replicas to how many of the job's group run there. */
void count_siblings(const struct job *job, struct replica *const *replicas, size_t count);

struct policy {
    const char *name;
    enum hint needs; /* only a policy that needs exact lengths is shown them */
    bool uncapped;   /* sends everything at once */

    /* Asked again when the job's group learns something. */
    struct priority (*rank)(const struct job *job);
    const struct placer *placer; /* without a function, the plan places and cuts: see plan.h */
};

/* The name of each policy, and NULL past the last. */
const char *policy_name(int index);
const struct policy *policy_at(int index);
