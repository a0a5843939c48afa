/*
 * The `auto` policy. A wave ends with its last request, so each job is weighed by how likely it is to be that one: by
 * its share of the sum of a high moment of the remaining lengths. To that is added a weight for the work that it gets
 * out of the way. Jobs are placed, moved and parked so that the fleet makes the most weighted tokens per second. Since
 * context slows a replica, that gathers the likely stragglers on a few light replicas and packs the rest.
 *
 * The core tells the plan of each change in a job's state. docs/auto.md has the reasoning and the measurements.
 */
#pragma once

#include "scheduler/queue.h"
#include "scheduler/wave.h"

struct sched;

struct plan {
    struct population population;
    struct list forecasts;    /* groups with jobs, the longest unrevised first */
    struct expected_load sum; /* of all jobs */
    double peak_urgency;      /* of that sum, since it was last added up afresh */
    double longest_tokens;    /* of any sample */
    struct step_cost cost;    /* of the mean replica */
    double replicas;          /* that are open; at least 1 */
    double slot_tokens;       /* the KV memory that there is for each slot; infinite if unknown */
    uint64_t review_ns;       /* no replica's review is due before this; 0 for never */
    size_t last_destination;
    struct list cuts; /* wanted, and not yet handed out */
    struct buf batch; /* scratch of a review */
};

void plan_init(struct plan *plan);
void plan_free(struct plan *plan);

/* `prompt` is borrowed. */
void plan_job_arrived(struct job *job, struct str prompt);

/* Before it is ranked, each time that it joins the queue. */
void plan_job_queued(struct sched *s, uint64_t now_ns, struct job *job);

/* Returns the most tokens that the call may make, or 0. */
uint32_t plan_call_began(struct sched *s, uint64_t now_ns, struct job *job);
void plan_call_ended(struct plan *plan, struct job *job);
void plan_job_ended(struct sched *s, uint64_t now_ns, struct job *job, const struct job_result *result);

struct priority plan_rank(const struct job *job);

/*
 * One of s->ready[0..count), or NULL if *job must wait for memory. Unless it is overdue, *job may be replaced by
 * another of its lane and wave that suits that replica better.
 */
struct replica *plan_place(struct sched *s, uint64_t now_ns, struct job **job, size_t count, bool overdue);

/* Looks over the batches that are due, and returns a job to abort, or NULL. */
struct job *plan_next_cut(struct sched *s, uint64_t now_ns);

/* Makes sure that the replica's batch is looked over in time; with `can_relieve`, before its memory runs out. */
void plan_book_review(struct plan *plan, uint64_t now_ns, struct replica *replica, bool can_relieve);

/* Takes in what has been learned of the replicas' costs, and which are open. */
void plan_survey(struct sched *s);

/* The rest is shared by plan*.c. */

static inline bool plan_can_abort(const struct job *job)
{
    return job->spec.resumable && job->spec.abortable && job->replica->spec.can_abort;
}

/* Adds up the stakes afresh, on the rare occasions when that is needed. */
void plan_mend_sums(struct sched *s);

/* The tokens that the wave's last job probably has left, and the part of them that is planned for. */
double plan_horizon(const struct plan *plan);
double plan_span(const struct plan *plan);

/* The length that is left if the job proves long. */
double urgent_tokens(const struct job *job);

void plan_appraise(struct sched *s, uint64_t now_ns, struct job *job);
void plan_revise(struct sched *s, uint64_t now_ns, struct group *group);
void plan_count_on(struct job *job, struct replica *replica);

/* A running sibling on the replica, or NULL. With `sharing`, only one whose prompt another stores. */
struct job *sibling_on(const struct job *job, const struct replica *replica, bool sharing);

/* Wants the running job cut. `bound_for` may be NULL. Under any policy, plan_next_cut() then hands it out. */
void plan_cut(struct plan *plan, struct job *job, struct replica *bound_for, const char *reason);

/* Undoes what a cut has set aside. */
void plan_forget_move(struct job *job);

/* KV tokens that are free now; infinite if that is unknown. */
double plan_room(const struct replica *replica, uint64_t now_ns);
bool plan_fits(const struct replica *replica, const struct job *job, double shared_tokens, uint64_t now_ns);

/* The part of the job's prompt that the replica's `siblings` store. */
uint32_t plan_shared_tokens(const struct job *job, const struct replica *replica);

/* What the terms of the objective are worth at this moment. */
struct prices {
    double per_urgency, per_sequence, per_context_token;
    double span_steps, span_seconds;
};

struct prices plan_prices(const struct plan *plan);

#define MOVE_MARGIN 1.5 /* a move must gain so many times what its prefill costs */

/* The weighted tokens that the job adds by running there for the span, after prefilling `missing_tokens`. */
double plan_gain(const struct prices *prices, const struct replica *replica, const struct job *job,
                 double missing_tokens);
