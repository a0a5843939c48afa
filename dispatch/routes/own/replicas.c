/* POST /tailgate/v1/replicas: an operator adds, drains, removes or unfences an engine. */
#include "base/json/write.h"
#include "base/log.h"
#include "base/settings.h"
#include "dispatch/routes/route.h"
#include "engines/fleet_state.h"
#include "engines/prober.h"

#include <stdlib.h>

enum action { ACTION_ADD, ACTION_DRAIN, ACTION_REMOVE, ACTION_UNFENCE };

static const char *action_name(int action)
{
    return (const char *const[]){"add", "drain", "remove", "unfence", NULL}[action];
}

/* The operator names the version, so that a call which is late, or repeated, cannot vouch for the next. */
static bool unfence(const struct updater *updater, struct engine *engine, struct str body,
                    struct http_exchange *exchange)
{
    const struct fleet *fleet = engine->fleet;
    bool busy = updater->syncing_to || updater->catching_up || engine->weights->updating;
    struct error error;
    char *version = NULL;
    bool named = sync_version_parse(json_get(body, "version"), &version, &error), done = false;
    if (!named)
        http_reply_error(exchange, 400, "invalid_field", "to unfence an engine, say which weights it holds: %s",
                         error.text);
    else if (strcmp(version, fleet->weights->version) != 0 || weights_await_first_update(fleet))
        http_reply_error(exchange, 409, "wrong_version", "the fleet is at version %s%s", fleet->weights->version,
                         fleet->weights->managed ? "" : ", and has not been synced");
    else if (busy || engine->health == HEALTH_DEAD || engine->health == HEALTH_DETECTING)
        http_reply_error(exchange, 409, "engine_unavailable", "%s cannot be unfenced now: %s", engine->url,
                         busy ? "a sync is running" : engine_problem(engine));
    else
        done = true;
    free(version);
    if (done && engine->weights->fence) {
        weights_on_vouched_for(engine);
        prober_refresh(engine); /* The probe ends a pause of ours. */
    }
    return done;
}

/* Returns NULL if it has answered. */
static struct engine *act(struct daemon *daemon, struct http_exchange *exchange, enum action action, const char *url,
                          struct str body)
{
    if (action == ACTION_ADD)
        return route_add_engine(daemon->pools, exchange, url);
    daemon = pools_with_engine(daemon->pools, str_from(url));
    struct engine *engine = fleet_find(daemon->fleet, str_from(url));
    if (!engine) {
        http_reply_error(exchange, 404, "unknown_engine", "the fleet has no engine %s", url);
        return NULL;
    }
    if (action == ACTION_UNFENCE && !unfence(&daemon->updater, engine, body, exchange))
        return NULL;
    engine->draining |= action == ACTION_DRAIN;
    if (action == ACTION_REMOVE)
        fleet_retire(engine);
    engine_publish(engine);
    for (uint32_t rank = 0; action != ACTION_UNFENCE && !engine->weights->updating && rank < engine->rank_count; rank++)
        gate_recall(daemon->sched, engine->ranks[rank]->replica, true, "its replica is being drained");
    fleet_save(daemon->fleet);
    return engine;
}

static void replicas_route(struct daemon *daemon, struct http_exchange *exchange)
{
    struct buf text = {0}, json = {0};
    struct error error;
    struct str body = route_read_object(http_request_of(exchange),
                                        (const char *const[]){"action", "url", "version", NULL}, &text, &error);
    char *name = json_string_dup(json_get(body, "action")), *url = json_string_dup(json_get(body, "url"));
    int action = choice_find(action_name, str_from(name));
    const struct engine *engine = NULL;
    if (!body.ptr || action < 0 || !url)
        http_reply_error(exchange, 400, "invalid_field", "%s",
                         body.ptr ? "give the fields url, and action: add, drain, remove or unfence" : error.text);
    else
        engine = act(daemon, exchange, (enum action)action, url, body);
    if (engine) {
        log_info("an operator's call: %s %s", name, engine->url);
        json_open_object(&json, NULL);
        json_put_text(&json, "url", engine->url);
        json_put_text(&json, "state", rank_state_name(engine->ranks[0]));
        json_put_text(&json, "version", engine_version(engine));
        json_put_int(&json, "in_flight", engine_in_flight(engine));
        json_close_object(&json);
        http_reply_json(exchange, 200, &json);
    }
    free(name);
    free(url);
    buf_free(&text);
}

const struct route_entry replicas_routes[] = {{"POST", "/tailgate/v1/replicas", .serve = replicas_route}, {0}};
