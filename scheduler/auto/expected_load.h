/* Keeps each group's forecast and each job's expected load up to date, with their sums and the jobs' priorities. */
#pragma once

#include "scheduler/auto/state.h"

/* The tokens that the wave's last job probably has left, and the part of them over which gains are reckoned. */
double auto_horizon(const struct auto_state *state);
double auto_span(const struct auto_state *state);

/* The length that the job has left if it proves long. */
double auto_urgent_tokens(const struct job *job);
struct priority auto_priority(const struct job *job);

/* Works out the job's expected load afresh. */
void auto_appraise(struct sched *s, uint64_t now_ns, struct job *job);

/* Makes the group's forecast afresh, and then the loads and priorities of its queued jobs. */
void auto_revise_group(struct sched *s, uint64_t now_ns, struct group *group);

/* Moves the job's load into the sum of `replica`, which may be NULL. */
void auto_count_on(struct job *job, struct replica *replica);

/* Gives back the memory that a cut has set aside for the job's move. */
void auto_forget_move(struct job *job);

/* Adds up the loads afresh, on the rare occasions when rounding errors have come to matter. */
void auto_mend_sums(struct sched *s);

/* These are the policy's hooks of the same names. */
void auto_job_queued(struct sched *s, uint64_t now_ns, struct job *job);
void auto_job_ended(struct sched *s, uint64_t now_ns, struct job *job, const struct job_result *result);
