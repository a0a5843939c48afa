/* All engines, and the version of the weights that they should hold. */
#pragma once

#include "engines/dynamo/worker_list.h"
#include "engines/engine.h"
#include "net/worker.h"

#define DISK_TIMEOUT_NS (30 * SECOND) /* the longest that the journal is waited for */

struct fleet_options {
    const char *urls;
    struct dynamo_options dynamo;
    const char *engine_token;
    const char *allowed_hosts;
    int require_sync; /* nothing is served until a sync has committed */
    uint64_t poll_interval_ns, probe_timeout_ns, engine_timeout_ns;
};

struct fleet_events {
    void (*changed)(void *arg); /* the scheduler may have something new to decide */
    void (*polled)(void *arg, const struct rank_state *rank, uint64_t late_ns, uint32_t missed_polls);
    void (*evict)(void *arg, const struct engine *engine, const char *why); /* give up on its running calls */
};

struct fleet {
    struct event_base *base;
    struct sched *sched;
    struct fleet_options options;
    const struct fleet_events *events;
    void *arg;
    struct buf headers; /* of every call to an engine */

    struct discovery *discovery; /* NULL unless the engines come from Dynamo */
    struct engine **engines;
    size_t engine_count;
    struct buf departed; /* struct engine *. They stay in memory, since their replicas live as long as the scheduler */
    struct rank_state **ranks; /* by the id of their replica */

    /* What holds for every known engine that speaks a route, and so wherever a request may land. */
    struct route_support {
        const struct engine_kind *kind; /* NULL if they differ, or are of no known kind */
        const char *uncuttable;
        bool default_limit_unknown;
    } support[LANE_COUNT];

    struct fleet_weights *weights;

    struct worker *disk;
    char *state_path;
    int lock_fd;
    bool stopped_cleanly;
    struct fleet_saving {
        uint32_t queued, queued_for_sync;
        bool again; /* once the queued ones are done */
        char *problem;
        void (*done)(void *arg), *arg;
    } saving;
};

/* Locks the state folder, and reads the state. The scheduler's waves go on from the saved number. */
struct fleet *fleet_new(struct event_base *base, struct sched *sched, const struct fleet_options *options,
                        const char *state_dir, const struct fleet_events *events, void *arg, struct error *error);

/* The header lines of every call to an engine. */
void fleet_put_headers(const struct fleet_options *options, struct buf *lines);

/* With `save`, it first saves the state as that of a clean stop. */
void fleet_free(struct fleet *fleet, bool save);

static inline struct rank_state *fleet_rank(const struct fleet *fleet, const struct replica *replica)
{
    return fleet->ranks[replica->id];
}

/* By URL, without its options. NULL if it is not in the fleet, or is leaving. */
struct engine *fleet_find(const struct fleet *fleet, struct str url);

/* Loopback, the hosts of the configured engines, and TAILGATE_ALLOWED_HOSTS. */
bool fleet_allows(const struct fleet *fleet, const char *host, struct error *error);

/* `entry` has been checked. An engine that is there already takes its options, and is no longer drained. */
struct engine *fleet_add(struct fleet *fleet, struct str entry);

/* It takes nothing more, and leaves the fleet once its calls have ended. */
void fleet_retire(struct engine *engine);

/* False only if every engine is known, and none speaks the route. */
bool fleet_may_serve(const struct fleet *fleet, enum route route);

/* Says, engine by engine, why none takes requests on this route. */
void fleet_explain(const struct fleet *fleet, enum route route, struct buf *out);

/* Writes and syncs the state file off the loop. A failure is logged, and shown in the status. */
void fleet_save(struct fleet *fleet);

/*
 * For a sync, whose change a restart must not miss: if the file cannot be written, the next start doubts every engine.
 * One caller waits at a time. A NULL `done` ends the wait, and saves nothing.
 */
void fleet_journal(struct fleet *fleet, void (*done)(void *arg), void *arg);

/* For the engines. */
void fleet_add_rank(struct fleet *fleet, struct rank_state *rank);
void fleet_drop(struct engine *engine);
void fleet_survey(struct fleet *fleet);
void fleet_changed(struct fleet *fleet);
void fleet_report_poll(struct engine *engine, uint64_t late_ns, uint32_t missed_polls);
void fleet_evict(struct engine *engine, const char *why);
void fleet_version_observed(struct fleet *fleet, const char *version);
void fleet_forget_version(struct fleet *fleet);
