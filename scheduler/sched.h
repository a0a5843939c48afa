/*
 * The scheduler. It reads no socket, clock or environment and never calls back: the caller reports events, then takes
 * decisions from sched_next() until there are none. The same events give the same decisions. `now_ns` never decreases.
 *
 * A job belongs to the scheduler from sched_submit() to sched_end(), and every job gets exactly one sched_end().
 */
#pragma once

#include "scheduler/auto/plan.h"
#include "scheduler/gate.h"
#include "scheduler/policy.h"
#include "scheduler/queue.h"
#include "scheduler/wave.h"

struct sched_options {
    int policy;
    const struct policy *own_policy; /* used instead, if it is not NULL */
    uint32_t max_inflight;           /* for each replica; 0 for its own slots */
    uint32_t max_inflight_total;     /* 0 for no limit */
    uint32_t wave_max_requests;
    uint64_t wave_gap_ns;
    uint64_t hold_timeout_ns; /* 0 for none */
};

/* Callers may read this, and change it only through the functions below. */
struct sched {
    struct sched_options options;
    const struct policy *policy;
    struct waves waves;
    struct lengths recent;
    bool planning; /* the policy is `auto` */
    bool survey_due;
    struct plan plan;

    struct replica **replicas, **ready;
    size_t replica_count;
    struct lane {
        struct queue queue;
        uint32_t usable; /* replicas */
        uint64_t stranded_since_ns;
    } lanes[2 * LANE_COUNT]; /* the second half is for later jobs, while the gate is closed */

    struct gate gate;
    uint64_t gate_released_ns; /* when it last let held jobs into the queue */
    struct list held;          /* jobs that arrived while it was closed */
    uint32_t queued, running;  /* jobs; `queued` leaves out the held */
    uint64_t in_flight;        /* sequences */
    uint64_t last_serial, admissions;
};

enum decision_kind {
    DECIDE_SEND,       /* `job` now runs on job->replica */
    DECIDE_GIVE_UP,    /* `job` has had no usable replica for too long: end it before asking again */
    DECIDE_WAVE_ENDED, /* `wave` is over */
    DECIDE_CUT,        /* abort the running call of `job`, and requeue it with the tokens that it made; once a call */
};

/* Valid until the next call to the scheduler. */
struct decision {
    enum decision_kind kind;
    struct job *job;
    struct wave *wave;

    /* Of a DECIDE_SEND. The chosen replica's figures include the job. */
    struct replica *const *candidates;
    size_t candidate_count;
    bool overdue;
    uint32_t chunk_tokens; /* stop the call after so many, and requeue the job as cut; 0 to run to the end */
};

enum requeue_cause {
    REQUEUE_FAULT, /* the replica failed or refused: prefer another */
    REQUEUE_CUT,   /* we stopped it */
};

/* `history` outlives the scheduler. Inferred waves are numbered from last_wave + 1. */
struct sched *sched_new(const struct sched_options *options, struct history *history, uint64_t last_wave);
void sched_free(struct sched *s);

/* The replica starts down, and lives as long as the scheduler. */
struct replica *sched_add_replica(struct sched *s);
void sched_set_replica(struct sched *s, uint64_t now_ns, struct replica *replica, struct replica_spec spec);
void sched_sample(struct sched *s, uint64_t now_ns, struct replica *replica, const struct replica_sample *sample);
uint32_t sched_cap(const struct sched *s, const struct replica *replica);

/* `spec` is borrowed for the call. */
void sched_submit(struct sched *s, uint64_t now_ns, struct job *job, const struct job_spec *spec);

/* A running job's call is over and the job is not. It keeps `made_tokens` more, and waits to be placed again. */
void sched_requeue(struct sched *s, uint64_t now_ns, struct job *job, uint32_t made_tokens, enum requeue_cause cause);

/* In any state. The job's group and wave stay valid until the next sched_next(). */
void sched_end(struct sched *s, uint64_t now_ns, struct job *job, const struct job_result *result);

bool sched_next(struct sched *s, uint64_t now_ns, struct decision *decision);

/* When sched_next() may have something new though nothing has happened, which may be at once; 0 for never. */
uint64_t sched_wake_ns(const struct sched *s);

/* The output that each of the job's sequences is expected to end with, on what is known now. */
struct prediction sched_predict(const struct sched *s, const struct job *job);

/* The rest is shared within scheduler/. */

static inline uint32_t sched_lane_index(const struct sched *s, const struct job *job)
{
    return job->spec.lane + (job->cohort > s->gate.cohort ? LANE_COUNT : 0);
}

static inline struct lane *sched_lane_of(struct sched *s, const struct job *job)
{
    return &s->lanes[sched_lane_index(s, job)];
}

void sched_enqueue(struct sched *s, uint64_t now_ns, struct job *job);

/* After a change to the replica's spec, or to its place in a sync. */
void sched_refresh_lanes(struct sched *s, uint64_t now_ns, struct replica *replica);
