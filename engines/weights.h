/*
 * Which weights each engine holds, and whether it may be stale.
 *
 * Until a sync commits, the fleet is unmanaged: an engine's version is whatever label it reports, and only a failed
 * update fences it. Afterwards an engine serves only while it shows the stamp that it showed when its update ended.
 */
#pragma once

#include "base/str.h"

#define FIRST_VERSION "0"
#define STAMP_BYTES 132

struct engine;
struct fleet;

struct weights {
    char *version, *stamp;
    bool in_doubt, left_open, paused_by_us, observed, updating, failed_trial, outgoing, lost_contact, was_dead;
    const char *fence;
    char last_stamp[STAMP_BYTES];
    uint64_t stray_pause_ns;
    double latest_start, first_met;
    struct membership {
        char *name;
        uint64_t layout;
    } group;
};

struct fleet_weights {
    char *version, *path;
    uint64_t path_mark;
    bool version_counted, path_reused, borne_out, managed, may_be_new_run;
};

/* The saved state has missed a sync. Until the next commits, not even an engine that has restarted may serve. */
void weights_lose(struct fleet *fleet);
bool weights_are_lost(const struct fleet *fleet);

/* Whether each of its API processes has a label of its own, which only the one that took an update has changed. */
bool weights_label_is_per_process(const struct engine *engine);

/* The route that shows an engine's label. The second function takes the stamp from its answer. */
const char *weights_label_route(const struct engine *engine);
void weights_see_label(struct engine *engine, struct str json);

/* One of its API processes says when it started. That shows a restart of an engine whose label does not. */
void weights_see_start(struct engine *engine, double unix_time);

/* After a probe has succeeded. */
void weights_on_poll(struct engine *engine);

/* `process_gone` says that its port is closed, so whatever answers next is a new process. */
void weights_on_death(struct engine *engine, bool process_gone);

/* Sets the fence from what is known without a probe. */
void weights_judge(struct engine *engine);

/* An update has ended well, and engine->seen holds the new stamp. */
void weights_commit(struct engine *engine, const char *version);

/* An operator says that it holds the fleet's version. */
void weights_vouch(struct engine *engine);

/* The fleet is about to move on. It serves the weights that it has until a rolling sync reaches it, or not at all. */
void weights_keep_serving(struct engine *engine);
void weights_leave_behind(struct engine *engine);

/* Likewise, for one that is out of the fleet. It is judged if it returns. */
void weights_forget(struct engine *engine);

/* What its replies are labelled with; NULL if it is fenced. */
const char *engine_version(const struct engine *engine);

/* When the version moves on: engines that have left the fleet may be added again. */
void weights_forget_departed(const struct fleet *fleet);
