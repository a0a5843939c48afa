/*
 * What tailgate keeps in order to pose as one engine to a trainer, which pauses and updates it as it would that engine.
 *
 * A hold keeps admission closed: from a pause, a sleep or an update's first call, until none of the three is in force.
 * An update lies within a hold, and its engines are in doubt from before its first call until it is settled.
 */
#pragma once

#include "engines/fleet.h"
#include "sync/trainer/request.h"

struct daemon;
struct http_exchange;

struct trainer_options {
    uint64_t pause_warning_ns, queue_timeout_ns;
};

struct hold {
    uint64_t began_ns; /* 0 if there is none */
    uint64_t last_earlier_serial;
    uint64_t aborted_ns;  /* when its drain was cut short */
    char *route, *client; /* that began it */
    enum quiesce quiesce;
    bool quiet; /* nothing is waited for any more */
    bool paused, flushed, weights_changed;
    unsigned asleep;
    struct buf unpaused; /* struct engine *: those on which the pause failed */
};

struct update {
    uint64_t began_ns;  /* 0 if there is none */
    struct buf members; /* update.c's */
    char *label;        /* what we have called the new weights on the engines */
    char *version;      /* the trainer's own name for them, or NULL */
    char *refusal;      /* This is the first of its calls that an engine turned away, or NULL. */
    bool acted;         /* Some call may have changed some engine's weights. */
    bool advances;      /* the trainer has tried to change the weights */
    bool changes_base, spans_versions;
    bool bracket_open, bracket_empty, draft;
    bool may_go_on; /* the last call was a bucket, and nothing tells whether it was the last */
};

struct trainer_state {
    struct list calls;           /* struct admin, oldest first */
    struct buf counted;          /* struct engine *: those in the last world size that we gave */
    struct buf group;            /* likewise: those that were asked to join its collective */
    struct buf adapters;         /* char *: the names of those that are loaded */
    char *version_of_first_base; /* the fleet's, as long as nothing but adapters has been loaded */
    uint64_t updates, asked;
    struct hold hold;
    struct update update;
    struct timer idle, warning;
};

void trainer_init(struct daemon *daemon);

/* Answers its callers that the daemon is stopping, and frees everything. Engines in an update stay in doubt. */
void trainer_abandon(struct daemon *daemon);

/* Whether a call that takes turns is waiting or running. */
bool trainer_is_calling(const struct trainer_state *trainer);

/* Says in words who holds admission closed, and what for. False if there is no hold. */
bool hold_explain(const struct daemon *daemon, struct buf *out);

/* Adds the status's member `trainer`. */
void hold_describe(const struct daemon *daemon, struct buf *json);
