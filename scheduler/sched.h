/*
 * The scheduler. It reads no socket, clock or environment and never calls back: the caller reports events, then takes
 * decisions from sched_next() until there are none. The same events give the same decisions. `now_ns` never decreases.
 *
 * A job belongs to the scheduler from sched_submit() to sched_end(), and every job gets exactly one sched_end().
 */
#pragma once

#include "scheduler/state.h"

/* This is under the 300 s after which aiohttp gives up, and the 600 s of the openai and anthropic clients. */
#define USUAL_MAX_WITHHOLD_NS (240 * SECOND)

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

    /* The rest describes a DECIDE_SEND. The chosen replica's figures include the job. */
    struct replica *const *candidates;
    size_t candidate_count;
    bool overdue;
    uint32_t chunk_tokens; /* stop the call after so many, and requeue the job as cut; 0 to run to the end */
};

enum requeue_cause {
    REQUEUE_REFUSED, /* The replica turned it away, so another is preferred. */
    REQUEUE_LOST,   /* Its connection broke. With this and the next, it stays off the replica while there is another. */
    REQUEUE_FAILED, /* The replica answered with an error, or stalled. */
    REQUEUE_CUT,    /* We stopped it. */
};

/* `history` outlives the scheduler. Inferred waves are numbered from last_wave + 1. */
struct sched *sched_new(const struct sched_options *options, struct history *history, uint64_t last_wave);
void sched_free(struct sched *s);

/* The replica starts down, and lives as long as the scheduler. */
struct replica *sched_add_replica(struct sched *s);
void sched_set_replica(struct sched *s, uint64_t now_ns, struct replica *replica, struct replica_spec spec);
void sched_sample(struct sched *s, uint64_t now_ns, struct replica *replica, const struct replica_sample *sample);

/* `spec` is borrowed for the call. */
void sched_submit(struct sched *s, uint64_t now_ns, struct job *job, const struct job_spec *spec);

/* Counts so many jobs as arriving now. Returns the first one's ticket, and each of the others has the next serial. */
struct ticket sched_take_tickets(struct sched *s, uint32_t count);

/* Submits a job that has a ticket. So that no sync passes it by, one with the same cohort has been kept in meanwhile.
 */
void sched_submit_with(struct sched *s, uint64_t now_ns, struct job *job, const struct job_spec *spec,
                       struct ticket ticket);

/* A running job's call is over and the job is not. It keeps `made_tokens` more, and waits to be placed again. */
void sched_requeue(struct sched *s, uint64_t now_ns, struct job *job, uint32_t made_tokens, enum requeue_cause cause);

/* Whether a running job could be placed on some replica on which it has not failed. */
bool sched_has_untried_replica(const struct sched *s, const struct job *job);

/* Ends a job in any state. Its group and wave stay valid until the next sched_next(). */
void sched_end(struct sched *s, uint64_t now_ns, struct job *job, const struct job_result *result);

/* The session's episode will have no further turn. An unknown session is no error. */
void sched_finish_session(struct sched *s, const char *session);

/* From now on no job is withheld for longer than this. */
void sched_limit_withholding(struct sched *s, uint64_t most_ns);

/* While placing is held, queued jobs stay queued. */
void sched_hold_placing(struct sched *s, bool held);

bool sched_next(struct sched *s, uint64_t now_ns, struct decision *decision);

/* When sched_next() may have something new though nothing has happened, which may be at once; 0 for never. */
uint64_t sched_wake_ns(const struct sched *s);

/* The output that each of the job's sequences is expected to end with, on what is known now. */
struct prediction sched_predict(const struct sched *s, const struct job *job);
