/* Runs recorded lengths through the daemon's own scheduler and the engine model, in simulated time. */
#pragma once

#include "sim/offline/input.h"
#include "sim/offline/options.h"
#include "trace/record.h"

enum event_kind { EVENT_ARRIVE, EVENT_DELIVER, EVENT_ABORT, EVENT_ANSWER, EVENT_STEP, EVENT_POLL, EVENT_WAKE };

struct simulation_event {
    struct heap_node node;
    enum event_kind kind;
    bool pending;
    uint64_t at_ns, serial;
};

/* One sample, and the request of its present turn. */
struct rollout {
    struct job job;
    struct sequence sequence;
    struct simulation_event travel, abort;
    struct sent_wave *wave;
    const struct turn *first, *turn;
    size_t group_index;
    uint32_t shared_tokens;
    uint32_t counted_tokens;              /* how many of this call's tokens have been put down to a version */
    uint32_t first_version, last_version; /* the lowest and the highest that made a token */
    struct prefix_hits hits;
    VEC(struct placement) placements;
};

/* The samples that were sent together: a wave, or one group whose wave the scheduler must infer. */
struct sent_wave {
    struct link link;        /* Whoever sent the wave may list it by this. */
    char *name, *group_name; /* One of these is NULL. */
    size_t lap;              /* times that the input had been used up before. No prompt recurs in another lap */
    uint64_t key;            /* this and the next episode_count - 1 numbers are no other wave's */
    struct rollout *episodes;
    size_t episode_count, episodes_left, mixed_episodes;
    double tokens, version_sum; /* the sum is over tokens */
    uint32_t oldest_version;
};

struct modelled_engine {
    struct model model;
    struct simulation_event step, poll;
    struct replica *replica;
    uint32_t version; /* the version of its weights, which the scheduler is never told */
    char name[32];
};

struct simulation {
    const struct simulation_options *options;
    const struct input *input;
    const struct turn *end;
    size_t turns_sent, groups_sent;
    uint64_t shuffle;
    struct history history;
    struct sched *sched;
    struct modelled_engine *engines;
    struct heap events;
    struct simulation_event wake, trainer_wake;
    uint64_t now_ns, last_serial, calls;
    struct buf prompt, *records;
    struct record_context context;
    void (*on_finished)(void *arg, struct sent_wave *wave); /* It may be NULL. It may send more, but free nothing. */
    void *finished_arg;
};

struct wave_outcome {
    double seconds, calls, preemptions, prefilled_tokens, generated_tokens;
    double idle_seconds; /* the mean over replicas */
};

void outcome_add(struct wave_outcome *into, const struct wave_outcome *from, double weight);

/* Sends each group to one replica, in turn, as prefix-affinity routers and sharded trainers do. */
extern const struct policy policy_pinned_groups;

struct simulation *simulation_new(const struct input *input, const struct simulation_options *options,
                                  const struct policy *policy, uint64_t shuffle, struct buf *records);
void simulation_free(struct simulation *sim);
void simulation_schedule(struct simulation *sim, struct simulation_event *event, enum event_kind kind, uint64_t at_ns);

/* Goes to the next instant at which anything happens, and handles all of it as one pass of the daemon's loop. */
void simulation_advance(struct simulation *sim);

/* Carries out the scheduler's decisions. simulation_advance() does that itself. */
void simulation_decide(struct simulation *sim);

/* A paused engine runs nothing, keeps its requests, and is down for the scheduler. */
void simulation_set_paused(struct simulation *sim, struct modelled_engine *engine, bool paused);

/* Loads weights into a paused engine, and flushes its cache. */
void simulation_load_weights(struct modelled_engine *engine, uint32_t version);

/* What a poll of the engine's metrics would show. */
struct replica_sample simulation_read_gauges(const struct model *model);

/* The totals since the simulation began. */
struct wave_outcome simulation_totals(const struct simulation *sim);
