/*
 * A trainer's update, call by call. Engines are labelled before their weights are touched, and the label is read back
 * at the end: one that has restarted in between has lost it.
 */
#include "sync/trainer/update.h"

#include "base/json/write.h"
#include "engines/prober.h"

#include <inttypes.h>
#include <stdlib.h>

#define LABEL_ROUTE "/update_weight_version"

struct member *update_member(const struct update *update, const struct engine *engine)
{
    FOR_EACH_MEMBER (member, update)
        if (member->engine == engine)
            return member;
    return NULL;
}

void member_fail(struct member *member, const char *problem)
{
    if (!member->error)
        member->error = mem_strdup(problem);
}

void update_spoil(struct update *update)
{
    FOR_EACH_MEMBER (member, update)
        if (member->reached)
            member_fail(member, "one of the update's calls was malformed");
}

void update_free(struct update *update)
{
    FOR_EACH_MEMBER (member, update) {
        member->engine->refs--;
        free(member->error);
    }
    buf_free(&update->members);
    free(update->label);
    free(update->version);
    free(update->refusal);
    *update = (struct update){0};
}

bool update_has_first_base(const struct daemon *daemon)
{
    return !daemon->trainer.update.changes_base &&
           (!daemon->fleet->weights->managed ||
            str_is(str_from(daemon->trainer.version_of_first_base), daemon->fleet->weights->version));
}

bool update_withholds_resume(const struct trainer_state *trainer, const struct engine *engine)
{
    const struct member *member = update_member(&trainer->update, engine);
    return engine->weights->in_doubt && !(member && !member->error && trainer->hold.asleep);
}

enum stage_result update_save(struct admin *admin)
{
    admin->journaling = true;
    timer_after(&admin->timer, MIN(admin->daemon->options.sync.phase_timeout_ns, DISK_TIMEOUT_NS));
    fleet_journal(admin->daemon->fleet, admin_continue, admin);
    return STAGE_STARTED;
}

static void enrol(struct trainer_state *trainer, struct engine *engine, bool starts)
{
    if (update_member(&trainer->update, engine))
        return;
    struct member member = {.engine = engine,
                            .was_fenced = engine->weights->fence,
                            .was_in_doubt = engine->weights->in_doubt,
                            .complete = !engine->weights->fence};
    member.was_left_open = engine->weights->left_open;
    engine->weights->left_open |= starts;
    buf_add(&trainer->update.members, &member, sizeof member);
    engine->refs++;
    prober_interrupt(engine);
    engine->weights->updating = engine->weights->in_doubt = true;
    engine_publish(engine);
    if (engines_have(&trainer->hold.unpaused, engine))
        fleet_evict(engine, "the engine did not pause, and its weights are about to change");
}

/* A member of the group is called even if it seems dead: the others cannot do without it. */
enum stage_result update_journal(struct admin *admin)
{
    struct daemon *daemon = admin->daemon;
    struct trainer_state *trainer = &daemon->trainer;
    if ((admin->order.op < OP_START && !(admin->order.traits & TRAIT_DROPS_WEIGHTS)) || trainer->update.began_ns)
        return STAGE_NEXT;
    trainer->update.began_ns = clock_now();
    for (size_t i = 0; i < daemon->fleet->engine_count; i++)
        if (engine_is_there(daemon->fleet->engines[i]) && !daemon->fleet->engines[i]->retired)
            enrol(trainer, daemon->fleet->engines[i], admin->order.op == OP_START);
    for (size_t i = 0; i < engines_count(&trainer->group); i++)
        enrol(trainer, engines_at(&trainer->group, i), admin->order.op == OP_START);
    waves_hurry(&daemon->sched->waves); /* so that they are recorded under the version that they ran on */
    return update_save(admin);
}

static char **find_adapter(const struct trainer_state *trainer, const char *name)
{
    char **names = (char **)trainer->adapters.ptr;
    for (size_t i = 0; i < trainer->adapters.len / sizeof *names; i++)
        if (strcmp(names[i], name) == 0)
            return &names[i];
    return NULL;
}

/* Whether this adapter is all that an engine needs, after a restart or a load that failed. */
static bool adapter_suffices(const struct admin *admin)
{
    const struct trainer_state *trainer = &admin->daemon->trainer;
    return admin->order.op == OP_LOAD_ADAPTER && update_has_first_base(admin->daemon) &&
           !admin->daemon->fleet->options.require_sync &&
           trainer->adapters.len == (find_adapter(trainer, admin->order.adapter) ? sizeof(char *) : 0);
}

/* Whether it sends all the weights, or begins to, so that what went wrong before no longer matters. */
static bool starts_afresh(const struct admin *admin)
{
    const struct admin_request *order = &admin->order;
    if (order->op == OP_LOAD)
        return !(order->traits & TRAIT_BUCKET) && !admin->daemon->trainer.update.bracket_open;
    return order->op == OP_START ? !(order->traits & TRAIT_DRAFT) : adapter_suffices(admin);
}

static bool is_for(const struct admin *admin, struct member *member)
{
    const struct buf *group = &admin->daemon->trainer.group;
    enum admin_op op = admin->order.op;
    if (admin->order.traits & TRAIT_COLLECTIVE && group->len && !engines_have(group, member->engine)) {
        member_fail(member, "it is not in the trainer's group, which formed without it");
        return false;
    }
    if (starts_afresh(admin))
        mem_replace(&member->error, NULL);
    if (op == OP_LABEL || op == OP_LOAD_ADAPTER)
        return !member->error && (member->complete || adapter_suffices(admin));
    return !member->error || op == OP_FINISH; /* which lets the engine begin another */
}

enum stage_result update_choose(struct admin *admin)
{
    struct update *update = &admin->daemon->trainer.update;
    const struct admin_request *order = &admin->order;
    if (order->op < OP_START)
        return STAGE_NEXT;
    const char *cause = "no engine is up";
    FOR_EACH_MEMBER (member, update) {
        if (is_for(admin, member))
            fanout_add(&admin->relay, member->engine);
        else
            cause = member->error ? member->error : "every engine is fenced";
    }
    if (order->op <= OP_FINISH) {
        update->advances = update->changes_base = update->spans_versions = true;
        update->may_go_on = order->traits & TRAIT_BUCKET;
    }
    if (order->op == OP_START) {
        update->bracket_open = update->bracket_empty = true;
        update->draft = order->traits & TRAIT_DRAFT;
    }
    if (order->version)
        mem_replace(&update->version, order->version);
    if (!fanout_count(&admin->relay))
        return admin_refuse(admin, 502, "update_failed", "no engine can take %.*s: %s",
                            STR_ARG(http_path(&admin->message)), cause);
    return STAGE_NEXT;
}

void update_add_closing(struct fanout *fanout, struct engine *engine)
{
    struct admin_call *call = fanout_add(fanout, engine);
    buf_add_text(&call->target,
                 engine->capabilities.kind == &kind_sglang ? "/end_weight_update" : "/finish_weight_update");
    buf_add_text(&call->body, "{}");
}

/* Both engines take this body. A release that lacks the route goes without a label. */
void update_add_labelling(struct fanout *fanout, struct engine *engine, const char *label)
{
    struct admin_call *call = fanout_add(fanout, engine);
    buf_add_text(&call->target, LABEL_ROUTE);
    json_open_object(&call->body, NULL);
    json_put_text(&call->body, "new_version", label);
    json_put_bool(&call->body, "abort_all_requests", false);
    json_close_object(&call->body);
}

/* An engine on which an earlier update was left open would refuse to begin this one. */
enum stage_result update_close_old(struct admin *admin)
{
    const struct update *update = &admin->daemon->trainer.update;
    if (admin->order.op != OP_START || update->label)
        return STAGE_NEXT;
    FOR_EACH_CALL (call, &admin->relay)
        if (update_member(update, call->engine)->was_left_open)
            update_add_closing(&admin->aside, call->engine);
    admin_call_aside(admin, "POST", STR_NONE);
    return STAGE_STARTED;
}

static char *next_version(struct daemon *daemon)
{
    uint64_t last;
    if (daemon->trainer.update.version)
        return mem_strdup(daemon->trainer.update.version);
    bool counted = str_to_u64(str_from(daemon->fleet->weights->version), &last) && last < UINT64_MAX;
    return mem_printf("%" PRIu64, (counted ? last : daemon->trainer.updates) + 1);
}

static enum stage_result label(struct admin *admin)
{
    struct update *update = &admin->daemon->trainer.update;
    if (update->label || !update->advances)
        return STAGE_NEXT;
    update->label = next_version(admin->daemon);
    fanout_clear(&admin->aside);
    FOR_EACH_CALL (call, &admin->relay) {
        const struct engine_kind *kind = call->engine->capabilities.kind;
        if (call->problem || !kind->stamp_is_label || admin->order.op == OP_LABEL)
            continue;
        update_member(update, call->engine)->reached = true;
        update_add_labelling(&admin->aside, call->engine, update->label);
    }
    admin_call_aside(admin, "POST", STR_NONE);
    return STAGE_STARTED;
}

enum stage_result update_label_first(struct admin *admin)
{
    return admin->order.op >= OP_START && admin->order.op <= OP_FINISH ? label(admin) : STAGE_NEXT;
}

enum stage_result update_note_labels(struct admin *admin)
{
    FOR_EACH_CALL (call, &admin->aside)
        if (str_is(buf_str(&call->target), LABEL_ROUTE) && !admin_call_was_turned_away(call))
            update_member(&admin->daemon->trainer.update, call->engine)->labelled = true;
    return STAGE_NEXT;
}

/* An adapter that every engine refuses has changed nothing, so its label has to wait. */
enum stage_result update_label_last(struct admin *admin)
{
    return admin->order.op >= OP_START ? label(admin) : STAGE_NEXT;
}

static void note_adapter(struct admin *admin)
{
    struct trainer_state *trainer = &admin->daemon->trainer;
    char **known = find_adapter(trainer, admin->order.adapter);
    if (admin->order.op == OP_LOAD_ADAPTER) {
        trainer->update.spans_versions |= known != NULL; /* running requests go on with the new one */
        char *name = known ? NULL : mem_strdup(admin->order.adapter);
        buf_add(&trainer->adapters, &name, known ? 0 : sizeof name);
    } else if (known) {
        free(*known);
        trainer->adapters.len -= sizeof *known;
        *known = *(char **)(trainer->adapters.ptr + trainer->adapters.len);
    }
}

static void note_call(struct admin *admin, const struct admin_call *call, bool collective_failed)
{
    const struct trainer_state *trainer = &admin->daemon->trainer;
    struct member *member = update_member(&trainer->update, call->engine);
    enum admin_op op = admin->order.op;
    member->reached |= call->outcome == HTTP_REPLIED || admin_call_may_have_acted(call);
    if ((op == OP_START && !admin_call_was_turned_away(call)) || (op == OP_FINISH && !call->problem))
        member->opened = call->engine->weights->left_open = op == OP_START;
    if (call->problem || collective_failed) {
        struct error error;
        error_set(&error, "%.*s: %s", STR_ARG(http_path(&admin->message)),
                  call->problem ? call->problem : "it shares its collective with an engine that failed");
        member_fail(member, error.text);
    } else if (op == OP_LOAD && !trainer->update.draft) {
        /* Loose buckets may be only the rest of an update that a long gap has split. */
        bool whole = !(admin->order.traits & TRAIT_BUCKET) || trainer->update.bracket_open || trainer->hold.paused ||
                     trainer->hold.asleep;
        member->complete |= !member->was_fenced || (whole && !trainer->adapters.len);
    } else if (op == OP_LOAD_ADAPTER) {
        member->complete = true;
    } else if (op == OP_FINISH && trainer->update.bracket_empty) {
        member_fail(member, "the trainer finished an update that carried no weights");
    }
}

static bool all_refused(const struct fanout *relay)
{
    FOR_EACH_CALL (call, relay)
        if (admin_call_may_have_acted(call))
            return false;
    return true;
}

/* A start and a finish that succeed move no weights by themselves. Returns whether every engine turned the call away.
 */
static bool note_refusals(struct admin *admin)
{
    struct update *update = &admin->daemon->trainer.update;
    bool brackets = admin->order.op == OP_START || admin->order.op == OP_FINISH, all = fanout_count(&admin->relay);
    FOR_EACH_CALL (call, &admin->relay) {
        bool turned_away = admin_call_was_turned_away(call),
             sent = call->outcome == HTTP_REPLIED || admin_call_may_have_acted(call);
        all &= turned_away;
        update->acted |= sent && !turned_away && (call->problem || !brackets);
        if (turned_away && !update->refusal)
            update->refusal =
                mem_printf("%s: %.*s: %s", call->engine->url, STR_ARG(http_path(&admin->message)), call->problem);
    }
    return all;
}

/* Trainers try a start and a finish on releases that have neither, and go on without them. */
static void forget_bracket(struct update *update)
{
    update->bracket_open = update->bracket_empty = update->draft = false;
    FOR_EACH_MEMBER (member, update)
        member->engine->weights->left_open = member->was_left_open;
}

static bool has_opened_any(const struct update *update)
{
    FOR_EACH_MEMBER (member, update)
        if (member->opened)
            return true;
    return false;
}

enum stage_result update_note(struct admin *admin)
{
    struct update *update = &admin->daemon->trainer.update;
    const struct admin_request *order = &admin->order;
    bool partial = order->op == OP_LABEL || order->op == OP_LOAD_ADAPTER;
    FOR_EACH_CALL (call, &admin->relay) {
        struct member *member = update_member(update, call->engine);
        if (member && order->traits & TRAIT_DROPS_WEIGHTS && admin_call_may_have_acted(call)) {
            member->reached = update->changes_base = update->acted = true;
            member->complete = false;
        }
    }
    if (order->op == OP_UNLOAD_ADAPTER)
        note_adapter(admin);
    if (order->op < OP_START || (partial && all_refused(&admin->relay)))
        return STAGE_NEXT;
    if (note_refusals(admin) && (order->op == OP_START || order->op == OP_FINISH) && !has_opened_any(update)) {
        forget_bracket(update);
        return STAGE_NEXT;
    }
    bool collective_failed = admin->relay.request.collective && fanout_failure(&admin->relay);
    FOR_EACH_CALL (call, &admin->relay)
        note_call(admin, call, collective_failed);
    if (order->op == OP_LOAD_ADAPTER)
        note_adapter(admin);
    update->advances = true;
    update->bracket_empty &= order->op != OP_LOAD;
    if (order->op == OP_FINISH)
        update->bracket_open = update->bracket_empty = update->draft = false;
    return STAGE_NEXT;
}
