/*
 * Judges a replica by what its generations do, as HAProxy's `observe` and Envoy's outlier detection do.
 *
 * A failed call says nothing yet, since the request may be at fault. It becomes a strike against the replica once the
 * same request has succeeded on another, and is withdrawn if the request never does. A replica is kept out after a few
 * failures in a row, or a few strikes, and it counts as benched once it has the strikes. It returns by a trial of one
 * call, after a backoff.
 */
#pragma once

#include "net/loop.h"

struct rank_state;

struct bench {
    enum { BENCH_IN, BENCH_OUT, BENCH_TRIAL_DUE, BENCH_ON_TRIAL } place;
    uint32_t streak;     /* So many calls have failed since its last success, and have not been withdrawn. */
    double strikes;      /* Each success wears these down. */
    uint64_t slowest_ns; /* The slowest failure of the streak took this long. */
    uint64_t cleared_ns; /* Failures before this no longer count. */
    uint64_t backoff_ns;
    char *cause; /* This says why the last call failed, or why it is out. */
    struct timer timer;
};

void bench_init(struct rank_state *rank, struct event_base *base);
void bench_free(struct rank_state *rank);

/* Forgets all that is held against it, because its process may be another. */
void bench_clear(struct rank_state *rank);

/* Returns whether the call is the replica's trial. */
bool bench_on_call_began(struct rank_state *rank);

/* A trial has ended in a way that shows nothing, or has shown what it could. Another is due if it is still on trial. */
void bench_on_trial_over(struct rank_state *rank);

void bench_on_success(struct rank_state *rank, bool was_trial);
void bench_on_failure(struct rank_state *rank, bool was_trial, uint64_t sent_ns, const char *problem);

/* The request that failed here at `failed_ns` has succeeded on another replica, or has ended without doing so. */
void bench_on_verdict(struct rank_state *rank, uint64_t failed_ns, bool guilty);

/* Whether it takes nothing just now, where another replica could; and whether strikes are the reason. */
bool bench_keeps_out(const struct bench *bench);
bool bench_is_benched(const struct bench *bench);
