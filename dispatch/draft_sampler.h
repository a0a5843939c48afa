/*
 * Replays some finished outputs against the suffix drafter, on a thread of its own and within a share of the daemon's
 * CPU time. It holds the ids of one output at a time, until that has been replayed.
 *
 * An output is taken whenever the budget is not overdrawn, whatever its length, since waiting for one that the budget
 * covers would favour short ones. So the budget can be overdrawn by one replay, and then nothing is taken until that is
 * made up.
 */
#pragma once

#include "base/str.h"
#include "net/worker.h"
#include "trace/drafter.h"

/* All zeros is a sampler that is switched off. */
struct draft_sampler {
    struct worker *worker;
    struct task *task;
    uint64_t next_look_ns;           /* The budget is overdrawn at least until then. */
    uint64_t loop_ns, worker_ns;     /* It has taken so much time on each thread. */
    struct draft_tally newer, older; /* The first replaces the second when it is full. */
};

/* Each is the inside of a JSON array of ids, and is borrowed. The output is the last two, of which one may be empty. */
struct finished_output {
    struct str prompt, front, back;
};

void draft_sampler_start(struct draft_sampler *sampler, struct event_base *base);
void draft_sampler_free(struct draft_sampler *sampler);

/* Whether an output would be taken now. Nearly every call is answered without a system call. */
bool draft_sampler_has_room(struct draft_sampler *sampler);

/* Call it only if there is room. */
void draft_sampler_take(struct draft_sampler *sampler, struct finished_output output);

/* This covers the latest outputs, which have one to two million tokens once there have been so many. */
struct draft_tally draft_sampler_tally(const struct draft_sampler *sampler);
