/*
 * Runs one sync: carries out each phase of the machine on the scheduler's gate, the engines and the state file.
 * driver.c goes from phase to phase; check.c, drain.c, transfer.c, reload.c and commit.c have those that are more than
 * a script.
 */
#pragma once

#include "engines/prober.h"
#include "sync/managed/confirm.h"
#include "sync/managed/coordinator.h"
#include "sync/managed/source.h"
#include "sync/ranks.h"

#define MAX_GROUPS 2 /* one for each kind of engine that can join a collective */

struct sync_group {
    const char *kind;
    uint32_t world_size;
    uint64_t members; /* a hash of who has which rank */
    const char *kept; /* the name of a group that exactly these engines are still in, or NULL */
    bool takes_unique_id, failed;
    bool turned_away; /* It failed because an engine refused a call, so the others may be intact. */
    bool disowned;    /* The sender has given it up, so whatever its engines report, they are not to be trusted. */
    struct nccl_needs nccl;
    bool limits_dtypes, on_rocm; /* Its engines take only some dtypes unpacked, and which depends on their GPUs. */
};

enum via { VIA_NOTHING, VIA_DISK, VIA_GROUP };

struct participant {
    struct sync *sync;
    struct engine *engine;
    struct probe_waiter probe;
    struct call_sequence sequence;
    struct sync_task task;
    enum via via;
    struct sync_group *group;
    struct rank_holder ranks;
    struct weights before; /* its flags only */
    bool was_paused;       /* it was asked to, at least */
    bool in_call;          /* of the collective's current step */
    bool turned_away;      /* It did not act on its last call. */
    bool opened, loaded;   /* It has started an update; and it may have taken weights. */
    bool reloading;        /* It has been asked to reload from disk. */
    bool unit_is_busy;     /* scratch of drain.c */
    char *error;
};

/* Callers may read this. */
struct sync {
    struct coordinator *coordinator;
    struct fleet *fleet;
    struct link link;
    enum sync_purpose purpose;
    struct sync_request request;
    enum sync_mode mode; /* This is the order's, unless the engines cannot do that one. */
    struct manifest manifest;
    char *previous_version, *error, *marker_error;

    struct sync_machine machine;
    struct participant *participants;
    struct sync_group groups[MAX_GROUPS];
    size_t group_count;
    char topology[17];

    /* Of the transfer. */
    enum collective_call step;
    struct bucket bucket; /* borrows from the order */
    size_t buckets_sent, buckets_confirmed, in_call;
    bool awaits_sender;
    struct participant *trial; /* This engine is trying the checkpoint before the others. It may be NULL. */
    struct timer grace;

    struct confirmation confirmation;
    struct source_look *look;
    uint64_t path_mark;

    struct timer timer, heartbeat;
    void (*on_timeout)(struct sync *sync); /* NULL if the timer means that the phase is over */
    struct buf phases;                     /* struct sync_phase_record */
    uint64_t began_ns, phase_began_ns, closed_at_ns, closed_ns, drain_deadline_ns;
    bool begun, rolling, source_checked, advanced, abandoned;
};

/* Takes over the order and the manifest. */
struct sync *sync_new(struct coordinator *coordinator, enum sync_purpose purpose, struct sync_request request,
                      struct manifest manifest);
void sync_begin(struct sync *sync);
void sync_abandon(struct sync *sync);
void sync_free(struct sync *sync);

/* Says in words what the phase is waiting for. */
void sync_explain(const struct sync *sync, struct buf *out);

/* The sender gives up: on the group of `kind`, or if that is NULL on all. */
void sync_give_up(struct sync *sync, const char *kind, const char *why);

/* For an order that has more buckets to come. `tensors` may be absent. */
bool transfer_add_bucket(struct sync *sync, struct str tensors, bool more, struct error *error);

/* The sender has finished broadcasting this many buckets. */
bool transfer_confirm(struct sync *sync, uint64_t buckets, struct error *error);

/* Fails if the sync's engines could not receive the bucket, or it differs from the last sync's. */
bool check_bucket(const struct sync *sync, const struct bucket *bucket, struct error *error);

/* Writes the answer to a plan. */
void plan_describe(const struct sync *sync, struct buf *json);

/* Whether it is fenced only because it lacks the version, or because it tried a bad checkpoint for the others. */
bool sync_would_catch_up(const struct engine *engine);

/* The rest is shared within sync/. */

static inline struct sync_member *member_of(const struct participant *participant)
{
    return &participant->sync->machine.members[participant - participant->sync->participants];
}

/* It lacks the version, and no round has reached it. */
static inline bool is_due(const struct participant *participant)
{
    return member_of(participant)->result == MEMBER_UNTOUCHED;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): `item` is declared here. */
#define FOR_EACH_PARTICIPANT(item, sync) \
    for (struct participant *item = (sync)->participants; item < (sync)->participants + (sync)->machine.count; item++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* The phase ends now, which may free the sync; or in the next turn of the loop. */
void sync_next_phase(struct sync *sync);
void sync_end_phase(struct sync *sync);
void sync_set_timeout(struct sync *sync, uint64_t delay_ns, void (*on_timeout)(struct sync *sync));

/* Keeps the first cause, and aborts if that can still be done. */
void sync_fail(struct sync *sync, const char *format, ...) PRINTF_LIKE(2, 3);
void sync_blame(struct participant *participant, const char *problem);

/* The phase ends with the last report. */
void sync_report(struct participant *participant, enum member_report what, const char *problem);
enum member_report report_of(enum sequence_outcome outcome);
void sync_run(struct participant *participant, const struct admin_step *steps, sequence_done_fn *done);
void sync_run_and_report(struct participant *participant, const struct admin_step *steps);

/* `json` holds the event's other members, and is freed. */
void sync_announce(const struct sync *sync, const char *event, struct buf *json);

void check_begin(struct sync *sync);
void check_end(struct sync *sync);
void drain_begin(struct sync *sync);
void drain_poke(struct sync *sync);
void transfer_join(struct sync *sync);
void transfer_begin(struct sync *sync);
void transfer_leave(struct sync *sync);
void transfer_fail_group(struct sync *sync, struct sync_group *group, const char *why);
void transfer_on_grace_over(void *arg);
void reload_begin(struct sync *sync);

/* If every reload has failed, this adds the remedy to the sync's error. */
void reload_advise(struct sync *sync);
void commit_journal(struct sync *sync);
void commit_round(struct sync *sync);

/* Ends what is left of the sync's hold on the fleet, and opens the gate. */
void commit_release(struct sync *sync);

/* A group is kept only for as long as its members and its way of packing stay the same. */
uint64_t group_layout(const struct sync *sync, const struct sync_group *group);
