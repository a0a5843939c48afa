#include "engines/adapter_supply.h"

#include "base/backoff.h"
#include "base/json/write.h"
#include "base/log.h"
#include "engines/fanout.h"
#include "engines/fleet_state.h"
#include "engines/prober.h"
#include "engines/stamp.h"

#define FIRST_BACKOFF_NS (100 * MILLISECOND)
#define AWAITED_BACKOFF_NS (400 * MILLISECOND)
#define LAST_BACKOFF_NS (5 * SECOND)
#define LOAD_TIMEOUT_NS (300 * SECOND)
#define MAX_REPLY_BYTES (16 * MIB)

static void on_timer(void *engine)
{
    supply_tend(engine);
}

void supply_init(struct engine *engine)
{
    timer_init(&engine->adapters.timer, engine->fleet->base, on_timer, engine);
}

static void end_call(struct engine_adapters *own)
{
    admin_call_clear(&own->call);
    mem_replace(&own->subject, NULL);
    mem_replace(&own->authorization, NULL);
    own->supply = SUPPLY_IDLE;
}

void supply_free(struct engine *engine)
{
    end_call(&engine->adapters);
    timer_stop(&engine->adapters.timer);
    mem_replace(&engine->adapters.failure, NULL);
    adapter_copies_free(&engine->adapters);
}

void supply_doubt(struct engine *engine)
{
    struct engine_adapters *own = &engine->adapters;
    own->settled = own->label_refused = false;
    if (!engine->fleet->adapters.loaded.count)
        return;
    own->unverified = true;
    timer_soon(&own->timer);
}

void supply_on_poll(struct engine *engine)
{
    const struct weights *weights = engine->weights;
    const char *stamp = engine->seen.stamp;
    bool telling = *stamp && engine->capabilities.kind->stamp_is_label && !label_is_per_process(engine);
    bool labelled = telling && strcmp(stamp, ENGINE_FIRST_LABEL) != 0;
    bool relabelled = telling && strcmp(stamp, weights->last_stamp) != 0 &&
                      !(labelled && engine->adapters.supply == SUPPLY_LABELLING);
    if (labelled && str_is(str_from(weights->stamp), stamp))
        engine->fleet->adapters.may_be_new_run = false;
    if (weights->was_dead || relabelled || (weights->lost_contact && !labelled))
        supply_doubt(engine);
}

/* An engine may have been started with an adapter of the same name, which need not be the latest. */
static void note_list(struct engine *engine, struct str models)
{
    struct fleet *fleet = engine->fleet;
    VEC_FOR_EACH (copy, &engine->adapters.copies)
        copy->unlisted = true;
    for (struct str rest = json_elements(json_get(models, "data")), model; json_next(&rest, NULL, &model);) {
        char *name = json_string_dup(json_get(model, "id")), *root = json_string_dup(json_get(model, "root"));
        const struct adapter *adapter = name ? adapter_find(fleet, name) : NULL;
        if (adapter && adapter->body) {
            const struct adapter_copy *copy = adapter_copy_find(engine, name);
            struct str path = json_get(json_parse(str_from(adapter->body), NULL), "lora_path");
            bool same = copy && (!root || json_string_is(path, root));
            adapter_copy_put(engine, name, same ? copy->serial : UNKNOWN_LOAD);
            fleet->adapters.may_be_new_run &= !same;
        }
        free(name);
        free(root);
    }
    engine->adapters.unverified = false;
}

/* Both engines refuse a name that they have with a 400 that says "already". */
static bool has_it_already(const struct admin_call *call)
{
    struct str body = buf_str(&call->reply.body);
    return call->reply.status == 400 && memmem(body.ptr, body.len, "already", strlen("already"));
}

static bool note_load(struct engine *engine, const struct admin_call *call)
{
    const struct engine_adapters *own = &engine->adapters;
    bool had_it = has_it_already(call);
    bool done = !call->problem || (had_it && adapter_copy_find(engine, own->subject));
    if (done || had_it || admin_call_may_have_acted(call))
        adapter_copy_put(engine, own->subject, done ? own->subject_serial : UNKNOWN_LOAD);
    if (!call->problem)
        log_info("%s has been given the adapter %s", engine->url, own->subject);
    return done;
}

static void note_label(struct engine *engine, const struct admin_call *call)
{
    engine->adapters.label_refused = call->problem;
    if (call->problem || engine->weights->updating || engine->fleet->weights->managed)
        return;
    prober_interrupt(engine); /* A probe that is under way may have seen it without the label. */
    weights_on_first_label(engine);
    prober_refresh(engine);
}

/* Returns false if the call must be made again. */
static bool note_answer(struct engine *engine, const struct admin_call *call)
{
    bool answered = call->outcome == HTTP_REPLIED && call->reply.status < 500;
    if (engine->adapters.supply == SUPPLY_LOADING)
        return note_load(engine, call);
    if (engine->adapters.supply == SUPPLY_LABELLING) {
        note_label(engine, call);
        return true;
    }
    if (answered && engine->adapters.supply == SUPPLY_LISTING)
        note_list(engine, json_parse(buf_str(&call->reply.body), NULL));
    else if (answered)
        adapter_copy_remove(engine, engine->adapters.subject);
    return answered;
}

static void on_answer(void *arg, struct admin_call *call)
{
    struct engine *engine = arg;
    struct engine_adapters *own = &engine->adapters;
    if (call->outcome == HTTP_REPLIED)
        admin_call_note_refusal(call);
    if (!note_answer(engine, call)) {
        if (!own->failure)
            log_warn("the adapters of %s cannot be brought up to date yet: %s", engine->url, call->problem);
        mem_replace(&own->failure, call->problem);
        own->backoff_ns =
            backoff_next(own->backoff_ns, FIRST_BACKOFF_NS, own->awaited ? AWAITED_BACKOFF_NS : LAST_BACKOFF_NS);
        timer_after(&own->timer, own->backoff_ns);
    } else {
        fleet_save(engine->fleet);
        timer_soon(&own->timer);
    }
    end_call(own);
    adapters_judge(engine);
}

/* The call has its target and its body. It borrows the key of any adapter, since one trainer has loaded them all. */
static void start(struct engine *engine, int supply, const char *subject)
{
    struct engine_adapters *own = &engine->adapters;
    bool brief = supply == SUPPLY_LISTING || supply == SUPPLY_LABELLING;
    own->supply = supply;
    mem_replace(&own->subject, subject);
    VEC_FOR_EACH (adapter, &engine->fleet->adapters.loaded)
        if (adapter->authorization)
            mem_replace(&own->authorization, adapter->authorization);
    admin_call_start(&own->call, &(struct call_options){.authorization = str_from(own->authorization),
                                                        .timeout_ns = brief ? engine->fleet->options.probe_timeout_ns
                                                                            : LOAD_TIMEOUT_NS,
                                                        .max_reply_bytes = MAX_REPLY_BYTES,
                                                        .resend = brief ? RESEND_FREELY : RESEND_NEVER,
                                                        .done = on_answer,
                                                        .arg = engine});
}

void supply_ask_unload(struct admin_call *call, const char *name)
{
    const char *route = call->engine->capabilities.kind->unload_adapter_route;
    buf_add_text(&call->target, route ? route : "/v1/unload_lora_adapter");
    json_open_object(&call->body, NULL);
    json_put_text(&call->body, "lora_name", name);
    json_close_object(&call->body);
}

/*
 * After a clean stop, a fleet in which no engine has any of the adapters has been started afresh, as in a new job on
 * the same nodes. That job would not expect them. Returns false while that cannot be told.
 */
static bool is_run_known(struct fleet *fleet)
{
    if (!fleet->adapters.may_be_new_run)
        return true;
    FOR_EACH_ENGINE (engine, fleet)
        if (engine->health == HEALTH_DETECTING || (engine_is_there(engine) && engine->adapters.unverified))
            return false;
    log_warn("no engine holds any of the saved adapters, so this is taken as a new run, which has none");
    adapters_forget(fleet);
    weights_on_adapters_forgotten(fleet);
    adapters_judge_all(fleet);
    fleet_save(fleet);
    return true;
}

static bool may_be_changed(const struct engine *engine)
{
    const struct weights *weights = engine->weights;
    bool at_large =
        !weights->updating && !weights->fence && engine->health == HEALTH_ALIVE && !fleet_is_held(engine->fleet);
    return !engine->fleet->adapters.changing && (engine->adapters.awaited || at_large);
}

/* The name of a copy that must go: one that is in the way of `lacked`, or else one that the fleet has unloaded. */
static const char *find_unwanted(const struct engine *engine, const struct adapter *lacked)
{
    if (lacked) {
        const struct adapter_copy *copy = adapter_copy_find(engine, lacked->name);
        return copy && copy->serial != lacked->serial ? copy->name : NULL;
    }
    VEC_FOR_EACH (copy, &engine->adapters.copies)
        if (!adapter_find(engine->fleet, copy->name))
            return copy->name;
    return NULL;
}

static bool wants_label(const struct engine *engine)
{
    const struct fleet_weights *fleet = engine->fleet->weights;
    return engine->fleet->adapters.loaded.count && !fleet->managed && !engine->weights->updating &&
           str_is(str_from(fleet->base_version), FIRST_VERSION) && !engine->adapters.label_refused &&
           strcmp(engine->weights->last_stamp, ENGINE_FIRST_LABEL) == 0 && !label_is_per_process(engine);
}

void supply_tend(struct engine *engine)
{
    struct engine_adapters *own = &engine->adapters;
    if (own->settled || own->supply != SUPPLY_IDLE || own->timer.due_ns > clock_now() || !engine_is_there(engine) ||
        engine->retired)
        return;
    own->call.engine = engine;
    if (own->unverified) {
        buf_add_text(&own->call.target, "/v1/models");
        start(engine, SUPPLY_LISTING, NULL);
        return;
    }
    if (!is_run_known(engine->fleet) || !may_be_changed(engine))
        return;
    const struct adapter *lacked = adapter_lacked_by(engine);
    const char *unwanted = find_unwanted(engine, lacked);
    if (unwanted) {
        supply_ask_unload(&own->call, unwanted);
        start(engine, SUPPLY_UNLOADING, unwanted);
    } else if (lacked) {
        buf_add_text(&own->call.target, lacked->route);
        buf_add_text(&own->call.body, lacked->body);
        own->subject_serial = lacked->serial;
        start(engine, SUPPLY_LOADING, lacked->name);
    } else if (wants_label(engine)) {
        label_give(&own->call, FIRST_VERSION);
        start(engine, SUPPLY_LABELLING, NULL);
    } else {
        mem_replace(&own->failure, NULL);
        own->backoff_ns = 0;
        own->settled = true;
        if (own->awaited)
            fleet_changed(engine->fleet);
    }
}

void supply_hurry(struct engine *engine)
{
    timer_stop(&engine->adapters.timer);
    engine->adapters.backoff_ns = 0;
    supply_tend(engine);
}
