/*
 * A trainer's load of an adapter. Once an engine has taken it, it is the fleet's: the others are given it by
 * engines/adapter_supply.c, and serve nothing until they have it. The base weights are never in doubt.
 */
#include "base/log.h"
#include "engines/adapter_supply.h"
#include "sync/trainer/stages.h"

#include <inttypes.h>

#define STRAGGLER_WAIT_NS (10 * SECOND) /* A shared folder may take this long to show new files to every host. */

/* A copy that the trainer takes to be gone would make the engine refuse the load. */
enum stage_result load_clear_name(struct trainer_call *call)
{
    struct trainer_state *trainer = call->trainer;
    const char *name = call->request.adapter;
    struct adapter *adapter = adapter_find(trainer->fleet, name);
    if (adapter && adapter->leaving_ns) /* A call that is frozen in an engine would go on with the old weights. */
        trainer->updater->events->adapter_users(trainer->updater->arg, adapter, USERS_EVICT);
    FOR_EACH_ENGINE (engine, trainer->fleet) {
        const struct adapter_copy *copy = adapter_copy_find(engine, name);
        bool is_current = copy && adapter && !adapter->leaving_ns && copy->serial == adapter->serial;
        if (copy && !is_current && adapter_may_go_to(trainer, engine))
            supply_ask_unload(fanout_add(&call->aside, engine), name);
    }
    return call_aside(call);
}

enum stage_result load_choose(struct trainer_call *call)
{
    const struct trainer_state *trainer = call->trainer;
    FOR_EACH_CALL (sent, &call->aside)
        if (!sent->problem)
            adapter_copy_remove(sent->engine, call->request.adapter);
    fanout_clear(&call->aside);
    FOR_EACH_ENGINE (engine, trainer->fleet)
        if (!engine->retired && adapter_may_go_to(trainer, engine))
            fanout_add(&call->relay, engine);
    if (!fanout_count(&call->relay))
        call_refuse(call, 502, "update_failed", "no engine can take %.*s: every engine is down or fenced",
                    STR_ARG(http_path(&call->message)));
    return STAGE_NEXT;
}

/* Other weights under a name that has been used need another version, and the next number is the trainer's. */
static char *version_after(const struct trainer_call *call, bool replaces)
{
    const struct fleet_weights *weights = call->trainer->fleet->weights;
    if (call->request.version || !replaces)
        return mem_strdup(call->request.version ? call->request.version : weights->version);
    struct str stem;
    uint64_t count = weights_split_version(weights, &stem);
    return mem_printf("%.*s+%" PRIu64, STR_ARG(stem), count + 1);
}

/* Calls that run on an engine go on with the new adapter if it has taken that, and must not go on otherwise. */
static void carry_running_calls(const struct trainer_state *trainer, const struct adapter *adapter)
{
    const struct updater *updater = trainer->updater;
    if (!trainer->hold.paused && !trainer->hold.asleep) /* They have run on while the engines were loading. */
        updater->events->frozen(updater->arg);
    FOR_EACH_ENGINE (engine, trainer->fleet) {
        const struct adapter_copy *copy = adapter_copy_find(engine, adapter->name);
        if (!copy || copy->serial != adapter->serial)
            fleet_evict(engine, "the engine has missed the replacement of an adapter");
        else if (trainer->hold.quiesce == QUIESCE_ABORT)
            fleet_evict(engine, "it outlasted the trainer's abort");
        else
            updater->events->thawed(updater->arg, engine, trainer->fleet->weights->version);
    }
}

static void adopt(struct trainer_call *call, bool replaces, bool in_place)
{
    struct trainer_state *trainer = call->trainer;
    struct fleet *fleet = trainer->fleet;
    struct str key = trainer->options.passes_key ? http_header(&call->message, "authorization") : STR_NONE;
    const struct adapter *adapter =
        adapter_put(fleet, call->request.adapter, http_target(&call->message), buf_str(&call->message.body), key);
    FOR_EACH_CALL (sent, &call->relay)
        if (!sent->problem)
            adapter_copy_put(sent->engine, adapter->name, adapter->serial);
    fleet->adapters.may_be_new_run = false;
    call->previous_version = mem_strdup(fleet->weights->version);
    char *version = version_after(call, replaces);
    weights_on_adapted(fleet, version);
    free(version);
    trainer->hold.weights_changed = true;
    if (in_place)
        carry_running_calls(trainer, adapter);
    if (replaces)
        trainer->updater->events->outdated_caches(trainer->updater->arg, trainer->hold.flushed);
}

/*
 * A load that no engine has taken changes nothing, unless it may have spoiled the adapter that it was to replace. A
 * trainer that overlooks that failure then gets no tokens from the old one.
 */
enum stage_result load_note(struct trainer_call *call)
{
    struct fleet *fleet = call->trainer->fleet;
    const char *name = call->request.adapter;
    const struct adapter *known = adapter_find(fleet, name);
    bool in_place = (known && !known->leaving_ns) || json_is_true(json_get(call->request.json, "load_inplace"));
    bool taken = false, tried = false, listed = false;
    FOR_EACH_CALL (sent, &call->relay) {
        taken |= !sent->problem;
        tried |= admin_call_may_have_acted(sent);
        if (admin_call_may_have_acted(sent))
            adapter_copy_put(sent->engine, name, UNKNOWN_LOAD);
        struct str models = json_get(buf_str(&sent->engine->models), "data");
        for (struct str rest = json_elements(models), model; json_next(&rest, NULL, &model);)
            listed |= json_string_is(json_get(model, "id"), name);
    }
    if (taken || (tried && known))
        adopt(call, listed || adapter_name_is_used(fleet, name), in_place && (listed || known));
    mem_replace(&fleet->adapters.changing, NULL);
    FOR_EACH_CALL (sent, &call->relay) /* One that was behind already would hold up every load. */
        sent->engine->adapters.awaited = taken && sent->outcome != HTTP_PORT_CLOSED && !sent->engine->adapters.problem;
    adapters_judge_all(fleet);
    call->deadline_ns = clock_now() + MIN(STRAGGLER_WAIT_NS, call->trainer->updater->options.phase_timeout_ns);
    FOR_EACH_CALL (sent, &call->relay)
        supply_hurry(sent->engine);
    return STAGE_NEXT;
}

enum stage_result load_await_stragglers(struct trainer_call *call)
{
    FOR_EACH_CALL (sent, &call->relay) {
        const struct engine *engine = sent->engine;
        call->waits |= engine->adapters.awaited && !engine->adapters.settled && engine_is_there(engine) &&
                       !engine->retired && clock_now() < call->deadline_ns;
    }
    if (call->waits) {
        timer_at(&call->timer, call->deadline_ns);
        return STAGE_AGAIN;
    }
    FOR_EACH_CALL (sent, &call->relay)
        sent->engine->adapters.awaited = false;
    return STAGE_NEXT;
}

static void record(const struct trainer_call *call)
{
    const struct trainer_state *trainer = call->trainer;
    struct update update = {.updater = trainer->updater, .previous_version = mem_strdup(call->previous_version)};
    struct enrolment *enrolments = mem_zalloc(fanout_count(&call->relay) * sizeof *enrolments), *next = enrolments;
    struct error cause = {0};
    size_t updated = 0;
    FOR_EACH_CALL (sent, &call->relay) {
        const char *problem = sent->engine->adapters.problem;
        update_enrol(&update, next, sent->engine);
        if (problem) {
            enrolment_fail(next, "%s", problem);
            error_set(&cause, "%s: %s", sent->engine->url, problem);
            log_error("%s is fenced: %s", sent->engine->url, problem);
        }
        next++->result = problem ? MEMBER_FAILED : MEMBER_UPDATED;
        updated += !problem;
    }
    update_note_phase(&update, "transfer", trainer->hold.began_ns);
    enum sync_outcome outcome = sync_outcome_of(updated, fanout_count(&call->relay), false, false);
    struct sync_record record = settle_start_record(trainer, trainer->fleet->weights->version, cause.text);
    log_info("the trainer's load of the adapter %s: %s", call->request.adapter, sync_outcome_name(outcome));
    update_record(&update, (struct update_report){.record = record, .outcome = outcome}, true);
    update_free(&update);
    free(enrolments);
}

/* The fleet has the adapter if any engine does. A trainer that was told otherwise would stop, or be refused next. */
enum stage_result load_settle(struct trainer_call *call)
{
    if (call->previous_version)
        record(call);
    call->any_success_will_do = true;
    return call_journal(call);
}
