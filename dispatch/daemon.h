/* The daemon: owns the scheduler, the fleet, the tracer and the server, and turns decisions into engine calls. */
#pragma once

#include "dispatch/tracer.h"
#include "dispatch/watch.h"
#include "net/http_server.h"
#include "sync/managed/coordinator.h"
#include "sync/trainer/trainer.h"

enum toggle { TOGGLE_OFF, TOGGLE_ON };

struct daemon_options {
    struct endpoint listen;
    const char *token;
    uint64_t max_body, shutdown_timeout_ns;
    uint32_t retries, history_prompts;
    double history_decay;
    int cut, split; /* enum toggle */
    uint32_t cut_every, cut_seed;
    uint64_t cut_after_ns;
    struct sched_options sched;
    struct fleet_options fleet;
    struct sync_options sync;
    struct tracer_options tracer;
    struct trainer_options trainer;
};

#define HISTOGRAM_BUCKETS 12
#define SLICE_NS (MILLISECOND / 2) /* of long work, before the loop gets a turn */

/* Totals since start-up, for /metrics. */
struct counters {
    uint64_t samples[FINISH_KINDS], rejected, queue_timeouts;
    uint64_t prompt_tokens, output_tokens, redraws, refusals, cuts;
    uint64_t waves, syncs[SYNC_OUTCOMES];
    struct histogram {
        uint64_t counts[HISTOGRAM_BUCKETS + 1];
        double sum;
    } queue_seconds, request_seconds;
    struct wave_summary last_wave;
};

struct daemon {
    struct event_base *base;
    struct daemon_options options;
    struct store_options store_options;
    char instance[17];
    uint64_t started_ns, last_id;

    struct history history;
    struct sched *sched;
    struct fleet *fleet;
    struct tracer tracer;
    struct http_server *server;
    struct counters counters;

    struct list requests; /* that have been submitted, oldest first */
    uint32_t submitting;  /* waves that are entering or leaving the scheduler in slices; nothing is placed meanwhile */
    struct updater updater;
    struct coordinator syncs;
    struct list sync_callers;
    struct buf last_sync;   /* its reply */
    struct buf sync_events; /* of the one that is running, as lines */
    struct list profiles;   /* profile_route.c's */
    struct trainer_state trainer;
    struct watch watch;
    bool aborts_due; /* a sample that a trainer has aborted may be waiting */
    struct worker *dump_worker, *wave_worker;
    uint32_t dumps;

    struct timer pump, wake, stop_timer, abort_timer;
    struct event signals[2];
    enum { SERVING, DRAINING, FLUSHING_REPLIES, FLUSHING_TRACES } stage;
    uint64_t stage_deadline_ns;
    struct buf scratch, headers; /* for one function at a time */
};

/* Serves until SIGTERM or SIGINT, and drains. False if it could not start. */
bool daemon_run(const struct daemon_options *options, const struct store_options *store, struct error *error);

/* Has the scheduler decide, once the events that are due have all been heard. */
static inline void daemon_poke(struct daemon *daemon)
{
    if (!daemon->pump.due_ns) /* if it is, it is letting the loop poll first */
        timer_soon(&daemon->pump);
}

/* Unique over all processes and their restarts. */
void daemon_new_id(struct daemon *daemon, char id[CALL_ID_BYTES]);

/* If the daemon is stopping, answers so and returns true. */
bool daemon_refuses_work(const struct daemon *daemon, struct http_exchange *exchange);
