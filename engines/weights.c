#include "engines/weights.h"

#include "base/log.h"
#include "engines/fleet.h"

#define REMEDY "; POST /tailgate/v1/sync brings it back"
#define REQUIRED_BY_LOSS 2      /* a value of the option require_sync, after off and on */
#define START_SPREAD_SECONDS 10 /* The API processes of one engine start within this of each other. */

static bool same(const char *a, const char *b)
{
    return a && b && strcmp(a, b) == 0;
}

/* The version that someone gave the engine, or NULL.  */
static const char *own_label(const struct engine *engine)
{
    const char *stamp = engine->seen.stamp;
    bool labelled = engine->capabilities.kind && engine->capabilities.kind->stamp_is_label && *stamp &&
                    !same(stamp, ENGINE_FIRST_LABEL);
    return labelled ? stamp : NULL;
}

bool weights_label_is_per_process(const struct engine *engine)
{
    return engine->capabilities.kind == &kind_sglang && engine->capabilities.api_processes > 1;
}

const char *weights_label_route(const struct engine *engine)
{
    if (engine->capabilities.kind != &kind_sglang)
        return "/weight_info";
    return weights_label_is_per_process(engine) && engine_can(engine, CAN_SHARE_LABEL) ? "/server_info" : "/model_info";
}

/* Where the processes disagree, only the scheduler's label counts. An engine with none is one that shows no label. */
void weights_see_label(struct engine *engine, struct str json)
{
    if (weights_label_is_per_process(engine))
        json = json_first(json_get(json, "internal_states"));
    engine_see_stamp(engine, json_get(json, "weight_version"));
}

void weights_see_start(struct engine *engine, double unix_time)
{
    if (unix_time <= engine->weights->latest_start)
        return;
    bool restarted =
        engine->weights->first_met > 0 &&
        (unix_time >= engine->weights->first_met || unix_time > engine->weights->latest_start + START_SPREAD_SECONDS);
    if (restarted)
        weights_on_death(engine, false);
    if (restarted || engine->weights->first_met <= 0)
        engine->weights->first_met = clock_to_unix(clock_now());
    engine->weights->latest_start = unix_time;
}

void weights_lose(struct fleet *fleet)
{
    fleet->options.require_sync = REQUIRED_BY_LOSS;
    fleet->weights->managed = fleet->weights->may_be_new_run = false;
    mem_replace(&fleet->weights->version, FIRST_VERSION);
    mem_replace(&fleet->weights->path, NULL);
    for (size_t i = 0; i < fleet->engine_count; i++)
        fleet->engines[i]->weights->in_doubt = fleet->engines[i]->weights->left_open =
            fleet->engines[i]->weights->paused_by_us = true;
}

bool weights_are_lost(const struct fleet *fleet)
{
    return !fleet->weights->managed && fleet->options.require_sync == REQUIRED_BY_LOSS;
}

void weights_judge(struct engine *engine)
{
    const struct fleet *fleet = engine->fleet;
    bool was_fenced = engine->weights->fence != NULL;
    engine->weights->fence = NULL;
    if (engine->weights->in_doubt)
        engine->weights->fence = "an update of its weights did not finish, so they may be half-loaded" REMEDY;
    else if (weights_are_lost(fleet))
        engine->weights->fence =
            "a sync could not be saved before the restart, so the fleet's version is not known" REMEDY;
    else if (!fleet->weights->managed && fleet->options.require_sync)
        engine->weights->fence = "TAILGATE_REQUIRE_SYNC is on, and no sync has committed yet";
    else if (fleet->weights->managed && !engine->weights->observed && !engine->weights->outgoing &&
             !same(engine->weights->version, fleet->weights->version))
        engine->weights->fence = "it is not known to hold the fleet's version, as after a restart" REMEDY;
    if (engine->weights->fence && !was_fenced) {
        log_warn("%s is fenced: %s", engine->url, engine->weights->fence);
        fleet_evict(engine, "the engine's weights may be stale");
    }
}

static void set_version(struct engine *engine, const char *version, bool observed)
{
    bool moved = observed && !same(version, engine->weights->version);
    mem_replace(&engine->weights->version, version);
    mem_replace(&engine->weights->stamp, version ? engine->seen.stamp : NULL);
    engine->weights->observed = observed;
    engine->weights->outgoing = false;
    if (moved) {
        log_info("%s reports version %s", engine->url, version);
        fleet_version_observed(engine->fleet, version);
    }
}

static bool is_unchanged(const struct engine *engine)
{
    const char *stamp = engine->seen.stamp, *known = engine->weights->stamp;
    if (!*stamp) /* it has none, or the call that shows it failed */
        return !engine->weights->was_dead && !(engine->weights->lost_contact && known && *known);
    /* An operator may have vouched for one with no label, and a new process has none either. */
    bool proves_nothing =
        same(stamp, ENGINE_FIRST_LABEL) && engine->weights->version && !same(engine->weights->version, FIRST_VERSION);
    return same(stamp, known) && !(proves_nothing && engine->weights->lost_contact);
}

static void judge_stamp(struct engine *engine)
{
    const char *label = own_label(engine);
    if (is_unchanged(engine))
        return;
    if (engine->weights->lost_contact || !label)
        engine->weights->group.layout = 0;
    if (same(label, engine->fleet->weights->version)) /* it was restarted with the right weights, and says so */
        set_version(engine, label, false);
    else if (label && !engine->weights->lost_contact &&
             !engine->weights->fence) /* the same process, updated around us */
        set_version(engine, label, true);
    else
        set_version(engine, NULL, false);
}

/*
 * After a clean stop, a fleet in which no engine still holds the saved version has been started afresh, as in a new
 * job on the same nodes. Fencing all of it would only hang that job.
 */
static void begin_anew_if_all_are_new(struct fleet *fleet)
{
    for (size_t i = 0; i < fleet->engine_count; i++) {
        const struct engine *engine = fleet->engines[i];
        if (engine->health == HEALTH_DETECTING || (engine->health == HEALTH_DEAD && engine->weights->version))
            return;
        fleet->weights->may_be_new_run &= !engine->weights->version;
    }
    if (!fleet->weights->may_be_new_run)
        return;
    log_warn("no engine holds version %s any more, so this is taken as a new run, at version " FIRST_VERSION,
             fleet->weights->version);
    fleet_forget_version(fleet);
    for (size_t i = 0; i < fleet->engine_count; i++) {
        struct engine *engine = fleet->engines[i];
        set_version(engine, own_label(engine), own_label(engine) != NULL);
        weights_judge(engine);
        engine_publish(engine);
    }
}

void weights_on_poll(struct engine *engine)
{
    /* If only the call for the label failed, the label that comes next must not look like a new one. */
    if (*engine->seen.stamp || !engine->capabilities.kind || !engine->capabilities.kind->stamp_is_label)
        memcpy(engine->weights->last_stamp, engine->seen.stamp, STAMP_BYTES);
    const char *label = engine->weights->in_doubt ? NULL : own_label(engine); /* or it may be of a sync that failed */
    bool vouched_for =
        engine->weights->version && !same(label, engine->weights->version) && same(label, engine->weights->stamp);
    if (engine->fleet->weights->managed)
        judge_stamp(engine);
    else if (!vouched_for)
        set_version(engine, label, label != NULL);
    engine->weights->lost_contact = engine->weights->was_dead = false;
    weights_judge(engine);
    engine->fleet->weights->borne_out |= engine->fleet->weights->managed && !engine->weights->fence;
    if (engine->fleet->weights->may_be_new_run)
        begin_anew_if_all_are_new(engine->fleet);
}

void weights_on_death(struct engine *engine, bool process_gone)
{
    engine->weights->lost_contact = engine->weights->was_dead = true;
    engine->weights->group.layout = 0;
    if (process_gone && engine->weights->in_doubt) {
        engine->weights->in_doubt = engine->weights->left_open = engine->weights->paused_by_us = false;
        set_version(engine, NULL, false);
        fleet_save(engine->fleet);
    }
}

void weights_commit(struct engine *engine, const char *version)
{
    set_version(engine, version, false);
    memcpy(engine->weights->last_stamp, engine->seen.stamp, STAMP_BYTES);
    engine->weights->in_doubt = engine->weights->left_open = engine->weights->was_dead = false;
    engine->weights->lost_contact = engine->suspect;
}

void weights_vouch(struct engine *engine)
{
    /* Otherwise its version is the one that it reports. The label of one in doubt may be that of a sync that failed. */
    if (engine->fleet->weights->managed ||
        (engine->weights->in_doubt && !same(engine->weights->last_stamp, engine->fleet->weights->version))) {
        mem_replace(&engine->weights->version, engine->fleet->weights->version);
        mem_replace(&engine->weights->stamp, engine->weights->last_stamp);
        engine->weights->observed = false;
    }
    engine->weights->in_doubt = false;
    weights_judge(engine);
}

void weights_keep_serving(struct engine *engine)
{
    if (!engine->weights->version)
        mem_replace(&engine->weights->version, FIRST_VERSION);
    mem_replace(&engine->weights->stamp, engine->weights->last_stamp);
    engine->weights->outgoing = true;
}

void weights_forget(struct engine *engine)
{
    mem_replace(&engine->weights->version, NULL); /* its name may be given to other weights later */
    mem_replace(&engine->weights->stamp, engine->weights->last_stamp);
    engine->weights->observed = engine->weights->outgoing = false;
}

void weights_leave_behind(struct engine *engine)
{
    weights_forget(engine);
    weights_judge(engine);
}

const char *engine_version(const struct engine *engine)
{
    if (engine->weights->fence)
        return NULL;
    return engine->weights->version ? engine->weights->version : FIRST_VERSION;
}

void weights_forget_departed(const struct fleet *fleet)
{
    for (size_t i = 0; i < fleet->departed.len / sizeof(struct engine *); i++)
        weights_forget(((struct engine **)fleet->departed.ptr)[i]);
}
