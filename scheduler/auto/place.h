/* Where a job fits, what it is worth there, and so where it goes or moves. */
#pragma once

#include "scheduler/auto/state.h"

#define MOVE_MARGIN 1.5 /* a move must gain so many times what its prefill costs */

/* What the terms of the objective are worth at this moment. */
struct prices {
    double per_urgency, per_sequence, per_context_token;
    double span_seconds;
};

struct prices auto_prices(const struct auto_state *state);

/* The weighted tokens that the job adds by running there for the span, after prefilling `missing_tokens`. */
double auto_gain(const struct prices *prices, const struct replica *replica, const struct job *job,
                 double missing_tokens);

/* KV tokens that are free now; infinite if that is unknown. */
double auto_room(const struct replica *replica, uint64_t now_ns);
bool auto_fits(const struct replica *replica, const struct job *job, double shared_tokens, uint64_t now_ns);

/* The part of the job's prompt that the replica's `siblings` store. */
uint32_t auto_shared_tokens(const struct job *job, const struct replica *replica);

/* A running sibling on the replica, or NULL. With `sharing`, only one whose prompt another stores. */
struct job *auto_sibling_on(const struct job *job, const struct replica *replica, bool sharing);

/* Takes in what has been learned of the replicas' costs, and which are open. */
void auto_survey_fleet(struct sched *s);

/* Returns NULL if the job must wait for memory. */
struct replica *auto_place(struct sched *s, struct offer *offer);

/* Makes sure that the replica's batch is reviewed in time; with `can_relieve`, before its memory runs out. */
void auto_book_review(struct sched *s, uint64_t now_ns, struct replica *replica, bool can_relieve);

/* Reviews one batch that is due, so that a large fleet's reviews are spread over many calls. */
void auto_review(struct sched *s, uint64_t now_ns);
