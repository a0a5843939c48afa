/* What happened in one wave, and what held it up. docs/traces.md defines each figure. */
#pragma once

#include "base/map.h"
#include "base/vec.h"
#include "scheduler/replica.h"

struct straggler {
    uint64_t serial;
    const struct group *group;
    const struct replica *replica; /* NULL if it never ran */
    uint64_t output_tokens;
    double predicted_tokens, queued_seconds, run_seconds;
};

/* All zeros is a wave that has not begun. */
struct wave_stats {
    uint32_t arrived, ended, truncated, unfinished;
    uint64_t began_ns;
    VEC(uint64_t) end_times; /* ascending */
    uint64_t prompt_tokens, output_tokens, longest_tokens;
    double log_error_sum; /* how far off the predictions were */
    uint32_t predictions;
    uint32_t forecasts, within_quantile[CALIBRATION_POINTS];
    uint32_t cuts;
    struct map uses;       /* replica id -> how this wave used it */
    struct straggler last; /* the job that ended last */
};

enum wave_limit { LIMIT_LONG_REQUEST, LIMIT_WORK, LIMIT_KV, LIMIT_SLOW_REPLICA };

/* What a wave's lower bound rests on. */
enum bound_basis {
    BASIS_COSTS, /* Every replica's fit has settled. */
    BASIS_PACE,  /* Some fit has not, so the figure follows the wave's own fastest calls, and may be beaten. */
    BASIS_WALL,  /* The estimate was no less than the time that the wave took, which stands in for it. */
};

struct wave_summary {
    uint64_t began_ns, ended_ns;
    uint32_t replicas;
    double seconds, lower_bound_seconds, idle_replica_seconds, tail_seconds;
    double imbalance, prediction_error; /* NaN with nothing to measure */
    double kv_full_seconds, preemptions;
    double slowdown; /* the straggler's replica against the others; NaN if there are none */
    enum wave_limit limit;
    enum bound_basis basis;
};

const char *wave_limit_name(enum wave_limit limit);
const char *bound_basis_name(enum bound_basis basis);

void wave_stats_free(struct wave_stats *stats);
void wave_stats_arrive(struct wave_stats *stats, uint64_t now_ns);

/* A job that a sync held is let go. If the wave has run nothing yet it begins now: the wait belongs to the sync. */
void wave_stats_release(struct wave_stats *stats, uint64_t now_ns);
void wave_stats_call_began(struct wave_stats *stats, const struct job *job);

/* `made_tokens` is what each of the job's sequences generated in this call. Call it once the replica has let it go. */
void wave_stats_call_ended(struct wave_stats *stats, const struct job *job, double made_tokens, uint64_t now_ns);
void wave_stats_job_ended(struct wave_stats *stats, const struct job *job, const struct job_result *result,
                          uint64_t now_ns);

/* Call before the replica takes the sample. */
void wave_stats_sample(struct wave_stats *stats, const struct replica *replica, const struct replica_sample *sample,
                       uint64_t now_ns);

/* At least one job of the wave must have ended. */
struct wave_summary wave_stats_summarise(const struct wave_stats *stats, struct replica *const *replicas, size_t count);
