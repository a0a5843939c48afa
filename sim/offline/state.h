/* A replay in progress: what replay.c, which runs the events, shares with the files that send it waves and syncs. */
#pragma once

#include "sim/offline/simulation.h"
#include "trace/record.h"

enum event_kind { EVENT_ARRIVE, EVENT_DELIVER, EVENT_ABORT, EVENT_ANSWER, EVENT_STEP, EVENT_POLL, EVENT_WAKE };

struct event {
    struct heap_node node;
    enum event_kind kind;
    bool pending;
    uint64_t at_ns, serial;
};

/* One sample, and the request of its present turn. */
struct episode {
    struct job job;
    struct sequence sequence;
    struct event travel, abort;
    struct replay_wave *wave;
    const struct turn *first, *turn;
    size_t group_index;
    uint32_t shared_tokens;
    uint32_t counted_tokens;              /* of this call, that have been put down to a version */
    uint32_t first_version, last_version; /* the lowest and the highest that made a token */
    struct buf placements;
};

struct replay_wave {
    struct link link; /* for its owner */
    char *name;
    size_t lap;   /* times that the input had been used up before. No prompt recurs in another lap */
    uint64_t key; /* this and the next episode_count - 1 numbers are no other wave's */
    struct episode *episodes;
    size_t episode_count, episodes_left, mixed_episodes;
    double tokens, version_sum; /* the sum is over tokens */
    uint32_t oldest_version;
};

struct replay_engine {
    struct model model;
    struct event step, poll;
    struct replica *replica;
    uint32_t version; /* of the weights that it holds, which the scheduler is never told */
    char name[32];
};

struct replay {
    const struct replay_options *options;
    const struct input *input;
    const struct turn *end;
    size_t turns_sent;
    uint64_t shuffle;
    struct history history;
    struct sched *sched;
    struct replay_engine *engines;
    struct heap events;
    struct event wake, trainer_wake;
    uint64_t now_ns, last_serial, calls;
    struct buf prompt, *records;
    struct record_context context;
};

struct replay *replay_new(const struct input *input, const struct replay_options *options, const struct policy *policy,
                          uint64_t shuffle, struct buf *records);
void replay_free(struct replay *r);
void replay_schedule(struct replay *r, struct event *event, enum event_kind kind, uint64_t at_ns);

/* Goes to the next instant at which anything happens. All that does is one turn of the daemon's loop. */
void replay_turn(struct replay *r);

/* Carries out the scheduler's decisions. A turn does that itself. */
void replay_decide(struct replay *r);

/* A paused engine runs nothing, keeps its requests, and is down for the scheduler. */
void replay_set_paused(struct replay *r, struct replay_engine *engine, bool paused);

/* Into a paused engine, whose cache is flushed. */
void replay_load_weights(struct replay_engine *engine, uint32_t version);

/* Since the replay began. */
struct wave_outcome replay_totals(const struct replay *r);

/* Sends the input's next wave, and after the last the first again. Free it once it has ended, or the replay has. */
struct replay_wave *replay_send_wave(struct replay *r);
void replay_wave_free(struct replay_wave *wave);
