#include "dispatch/routes/own/profile.h"

#include "base/json/write.h"
#include "base/log.h"
#include "base/settings.h"

#include <stdlib.h>

#define DEFAULT_TIMEOUT_NS (600 * SECOND)
#define MAX_TIMEOUT_NS (24 * 3600 * SECOND)
#define CHECK_NS (100 * MILLISECOND)

struct target {
    struct profile *profile;
    char *name, *error;
    bool heard, done;
    uint64_t silent_ns; /* It has had requests for so long without its plugin being heard. */
    int64_t first_step; /* It is -1 until the replica has stepped. */
    uint32_t steps, workers;
};

struct profile {
    struct link link;
    struct daemon *daemon;
    struct http_exchange *exchange;
    char id[CALL_ID_BYTES];
    uint32_t start, stop;
    uint64_t deadline_ns;
    VEC(struct target) targets;
    struct timer check;
};

struct rank_state *plugin_find_replica(const struct fleet *fleet, struct str name)
{
    FOR_EACH_ENGINE (engine, fleet)
        for (uint32_t k = 0; k < engine->rank_count; k++)
            if (str_is(name, engine->ranks[k]->name))
                return engine->ranks[k];
    return NULL;
}

static void profile_free(void *arg)
{
    struct profile *profile = arg;
    VEC_FOR_EACH (target, &profile->targets) {
        free(target->name);
        free(target->error);
    }
    list_remove(&profile->daemon->profiles, &profile->link);
    timer_stop(&profile->check);
    VEC_FREE(&profile->targets);
    free(profile);
}

/* The unfinished part that this replica has in some profile, or NULL. */
static struct target *find_target(const struct daemon *daemon, const char *name)
{
    LIST_FOR_EACH (profile, &daemon->profiles, struct profile, link)
        VEC_FOR_EACH (target, &profile->targets)
            if (!target->done && strcmp(target->name, name) == 0)
                return target;
    return NULL;
}

static void describe_target(const struct target *target, struct buf *json)
{
    json_open_object(json, NULL);
    json_put_text(json, "name", target->name);
    json_put_text(json, "result", target->error ? "incomplete" : "complete");
    if (target->first_step < 0)
        json_put_text(json, "first_step", NULL);
    else
        json_put_int(json, "first_step", target->first_step);
    json_put_int(json, "steps", target->steps);
    json_put_int(json, "workers", target->workers);
    json_put_text(json, "error", target->error);
    json_close_object(json);
}

/* If every replica is done, answers and frees the profile. */
static void answer_if_done(struct profile *profile)
{
    size_t count = profile->targets.count, failures = 0;
    const struct target *targets = profile->targets.items, *failed = NULL;
    for (size_t i = count; i-- > 0;) {
        if (!targets[i].done)
            return;
        failures += targets[i].error != NULL;
        failed = targets[i].error ? &targets[i] : failed;
    }
    struct buf json = {0};
    json_open_object(&json, NULL);
    json_put_text(&json, "outcome", failed ? "incomplete" : "complete");
    json_open_array(&json, "replicas");
    for (size_t i = 0; i < count; i++)
        describe_target(&targets[i], &json);
    json_close_array(&json);
    if (failed) {
        char *message = mem_printf("the capture is incomplete on %zu of %zu replicas; %s: %s", failures, count,
                                   failed->name, failed->error);
        route_put_error(&json, "incomplete", message);
        free(message);
    }
    json_close_object(&json);
    http_reply_json(profile->exchange, failed ? 502 : 200, &json);
    profile_free(profile);
}

/* Takes over `error`, which is NULL for success. */
static void finish(struct target *target, char *error)
{
    target->done = true;
    target->error = error;
}

static void check_target(const struct profile *profile, struct target *target, bool late)
{
    const struct daemon *daemon = profile->daemon;
    const struct rank_state *rank = plugin_find_replica(daemon->fleet, str_from(target->name));
    /* A plugin is recognised by a request that it runs, so silence tells nothing while it has none. */
    target->silent_ns += rank && rank->replica->in_flight ? CHECK_NS : 0;
    if (!rank || rank->engine->health == HEALTH_DEAD)
        finish(target, mem_strdup("the engine is dead"));
    else if (!target->heard && (late || target->silent_ns > 2 * daemon->options.fleet.probe_timeout_ns))
        finish(target, mem_strdup("no plugin has reported from it; start it with TAILGATE_PLUGIN=profile and "
                                  "TAILGATE_URL, and send it requests"));
    else if (late)
        finish(target,
               mem_printf("the time ran out after %u of %u steps", target->steps, profile->stop - profile->start));
}

static void check(void *arg)
{
    struct profile *profile = arg;
    bool late = clock_now() >= profile->deadline_ns;
    VEC_FOR_EACH (target, &profile->targets)
        if (!target->done)
            check_target(profile, target, late);
    timer_after(&profile->check, CHECK_NS);
    answer_if_done(profile);
}

static void take_progress(const struct profile *profile, struct target *target, struct str progress)
{
    json_to_i64(json_get(progress, "first_step"), &target->first_step);
    target->steps = json_count_or(json_get(progress, "steps"), 0);
    target->workers = json_count_or(json_get(progress, "workers"), 0);
    if (!json_is_true(json_get(progress, "done")))
        return;
    char *error = json_string_dup(json_get(progress, "error"));
    uint32_t wanted = profile->stop - profile->start;
    finish(target,
           error || target->steps == wanted ? error : mem_printf("it has %u of %u steps", target->steps, wanted));
}

void profile_hear(struct daemon *daemon, const struct rank_state *rank, struct str report, struct buf *reply)
{
    struct target *target = rank ? find_target(daemon, rank->name) : NULL;
    struct profile *profile = target ? target->profile : NULL;
    struct str progress = json_get(report, "profile");
    if (target && !json_is_true(json_get(report, "profiles")))
        finish(target, mem_strdup("its TAILGATE_PLUGIN does not name profile"));
    else if (target && json_string_is(json_get(progress, "id"), profile->id))
        take_progress(profile, target, progress);
    if (!target || target->done) {
        json_put_text(reply, "profile", NULL);
        if (target)
            answer_if_done(profile);
        return;
    }
    if (!target->heard)
        log_info("%s is armed for a profile", target->name);
    target->heard = true;
    json_open_object(reply, "profile");
    json_put_text(reply, "id", profile->id);
    json_put_int(reply, "start", profile->start);
    json_put_int(reply, "stop", profile->stop);
    json_put_number(reply, "seconds", ns_to_seconds(profile->deadline_ns - MIN(profile->deadline_ns, clock_now())));
    json_close_object(reply);
}

static bool read_bounds(struct profile *profile, struct str body, struct error *error)
{
    if (json_type_of(body) != JSON_OBJECT)
        return FAIL(error, "the body must be an object, such as {\"start\": 10, \"stop\": 20}");
    if (!json_check_fields(body, (const char *const[]){"start", "stop", "replicas", "timeout", NULL}, error))
        return false;
    struct str start = json_get(body, "start"), timeout = json_get(body, "timeout");
    profile->start = json_given(start) ? json_count_or(start, UINT32_MAX) : 0;
    profile->stop = json_count_or(json_get(body, "stop"), 0);
    if (profile->start >= profile->stop)
        return FAIL(error, "the fields start and stop must be whole numbers from 0, and stop the greater");
    uint64_t ns = DEFAULT_TIMEOUT_NS;
    if (json_given(timeout) &&
        !(json_unquoted(timeout).ptr && duration_parse(json_unquoted(timeout), &ns) && ns && ns <= MAX_TIMEOUT_NS))
        return FAIL(error, "the field timeout must be a duration of up to 24h, such as \"30s\"");
    profile->deadline_ns = clock_now() + ns;
    return true;
}

/* Adds the replica of this name, or all of the engine of this URL; or, for NULL, every one. Returns the status. */
static int add_targets(struct profile *profile, const char *name, struct error *error)
{
    bool found = false;
    FOR_EACH_ENGINE (engine, profile->daemon->fleet) {
        for (uint32_t k = 0; k < MIN(engine->rank_count, MAX(engine->capabilities.ranks, 1)); k++) {
            const char *own = engine->ranks[k]->name;
            if (name && strcmp(name, own) != 0 && strcmp(name, engine->url) != 0)
                continue;
            found = true;
            const struct target *taken = find_target(profile->daemon, own);
            if (!taken) {
                VEC_ADD(&profile->targets, (struct target){profile, mem_strdup(own), .first_step = -1});
            } else if (taken->profile != profile) {
                error_set(error, "another profile of %s is still running", own);
                return 409;
            }
        }
    }
    if (!found)
        error_set(error, "there is no replica%s%.200s; /tailgate/v1/status lists them", name ? " " : "",
                  name ? name : "");
    return found ? 200 : 400;
}

static int choose_targets(struct profile *profile, struct str names, struct error *error)
{
    if (!json_given(names))
        return add_targets(profile, NULL, error);
    struct str rest = json_elements(names), value = STR_NONE;
    int status;
    do {
        json_next(&rest, NULL, &value);
        char *name = json_string_dup(value);
        if (!name)
            error_set(error, "the field replicas must be a list of one or more names");
        status = name ? add_targets(profile, name, error) : 400;
        free(name);
    } while (status == 200 && rest.len);
    return status;
}

static void profile_route(struct daemon *daemon, struct http_exchange *exchange)
{
    static const struct http_handler handler = {.gone = profile_free};
    if (daemon_refuses_work(daemon, exchange))
        return;
    struct profile *profile = mem_zalloc(sizeof *profile);
    *profile = (struct profile){.daemon = daemon, .exchange = exchange};
    timer_init(&profile->check, daemon->base, check, profile);
    list_append(&daemon->profiles, &profile->link);

    struct error error;
    struct str body = json_parse(buf_str(&http_request_of(exchange)->body), &error);
    bool sound = body.ptr && read_bounds(profile, body, &error);
    int status = sound ? choose_targets(profile, json_get(body, "replicas"), &error) : 400;
    if (status != 200) {
        http_reply_error(exchange, status, status == 409 ? "profile_running" : "invalid_profile", "%s", error.text);
        profile_free(profile);
        return;
    }
    daemon_new_id(daemon, profile->id);
    timer_after(&profile->check, CHECK_NS);
    http_accept(exchange, &handler, profile);
}

void profile_route_abandon(struct daemon *daemon)
{
    LIST_FOR_EACH (profile, &daemon->profiles, struct profile, link) {
        http_reply_error(profile->exchange, 503, "shutting_down", "tailgate shut down before the profile finished");
        profile_free(profile);
    }
}

const struct route_entry profile_routes[] = {{"POST", "/tailgate/v1/profile", .serve = profile_route}, {0}};
