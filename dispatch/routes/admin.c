/* The engines' own admin routes. A call does not depend on its caller: it goes on if that leaves. */
#include "sync/trainer/admin.h"
#include "base/log.h"
#include "dispatch/request/aborts.h"
#include "dispatch/routes/routes.h"
#include "engines/hindrances.h"
#include "sync/managed/driver.h"
#include "sync/trainer/update.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define AGAIN_NS (2 * MILLISECOND)
#define DETECTION_WAIT_NS (60 * SECOND)

/* With neither a pause nor a start and a finish, this much silence ends an update. */
#define BUCKET_GAP_NS (2 * SECOND)

enum stage_result admin_refuse(struct admin *admin, int status, const char *code, const char *format, ...)
{
    struct error error;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error.text, sizeof error.text, format, arguments);
    va_end(arguments);
    admin->status = status;
    http_format_error(&admin->answer, status, code, error.text);
    log_warn("a trainer's call is refused: %s", error.text); /* some trainers do not look at the status */
    return STAGE_NEXT;
}

static struct fanout_request request_of(const struct admin *admin, const char *method, struct str target)
{
    const struct daemon_options *options = &admin->daemon->options;
    bool passes_key = !options->token && !options->fleet.engine_token;
    return (struct fanout_request){.method = method,
                                   .target = target,
                                   .authorization =
                                       passes_key ? http_header(&admin->message, "authorization") : STR_NONE,
                                   .timeout_ns = options->sync.phase_timeout_ns};
}

void admin_call_aside(struct admin *admin, const char *method, struct str target)
{
    struct fanout_request request = request_of(admin, method, target);
    request.repeatable = true;
    fanout_start(&admin->aside, &request);
}

static const struct admin *whose_turn(const struct trainer_state *trainer)
{
    LIST_FOR_EACH (admin, &trainer->calls, struct admin, link)
        if (admin->order.op >= OP_JOIN)
            return admin;
    return NULL;
}

bool trainer_is_calling(const struct trainer_state *trainer)
{
    return whose_turn(trainer) != NULL;
}

/* A trainer calls as soon as /health answers, which can be before the engines have. */
static enum stage_result await_turn(struct admin *admin)
{
    struct daemon *daemon = admin->daemon;
    struct admin_request *order = &admin->order;
    if (daemon->fleet->discovery && order->op != OP_ABORT)
        return admin_refuse(admin, 501, "route_not_served",
                            "Dynamo's workers have no route %.*s; /tailgate/v1/sync updates them",
                            STR_ARG(http_path(&admin->message)));
    size_t detecting = 0, there = 0;
    for (size_t i = 0; i < daemon->fleet->engine_count; i++) {
        detecting += daemon->fleet->engines[i]->health == HEALTH_DETECTING;
        there += engine_is_there(daemon->fleet->engines[i]);
    }
    bool needs_all = order->op == OP_WORLD_SIZE || (order->op >= OP_JOIN && !daemon->trainer.hold.began_ns);
    if (detecting && (needs_all || !there) && clock_now() < admin->arrived_ns + DETECTION_WAIT_NS)
        return STAGE_AGAIN;
    if (order->op < OP_JOIN)
        return STAGE_NEXT;
    if (whose_turn(&daemon->trainer) != admin || daemon->syncs.catch_up)
        return STAGE_AGAIN;
    timer_stop(&daemon->trainer.idle);
    if (daemon->syncs.sync)
        return admin_refuse(admin, 409, "sync_running", "a sync to version %s is still running",
                            daemon->syncs.sync->request.version);
    if (order->op == OP_FINISH && !daemon->trainer.update.advances) /* it must not vouch for anything */
        return admin_refuse(admin, 409, "no_update", "no update is open: it has failed, or it never began");
    return STAGE_NEXT;
}

/* A pause would abort what waits here before the engine had refused it. No key that the trainer sends can open such an
 * engine. */
static enum stage_result foresee_refusal(struct admin *admin)
{
    const struct fleet *fleet = admin->daemon->fleet;
    for (size_t i = 0; (admin->order.op == OP_JOIN || admin->order.op >= OP_PAUSE) && i < fleet->engine_count; i++) {
        const struct engine *engine = fleet->engines[i];
        if (engine_is_there(engine) && !engine->weights->fence && !engine->retired &&
            engine->capabilities.admin == ADMIN_LOCKED)
            return admin_refuse(admin, 403, "engine_refuses", "%s: %s: %s", engine->url,
                                hindrance_to_syncs(engine)->what, hindrance_to_syncs(engine)->fix);
    }
    return STAGE_NEXT;
}

/* Requests that froze go on at the resume, so by then each engine must have its version, or be fenced. */
static enum stage_result settle_before(struct admin *admin)
{
    const struct trainer_state *trainer = &admin->daemon->trainer;
    const struct hold *hold = &trainer->hold;
    enum admin_op op = admin->order.op;
    admin->settles = trainer->update.began_ns &&
                     (op == OP_SETTLE || (op == OP_RESUME && hold->paused && !hold->asleep) ||
                      (op == OP_WAKE && hold->asleep && !hold->paused && !(hold->asleep & ~admin->order.sleep)));
    return STAGE_NEXT;
}

static enum stage_result settle_after(struct admin *admin)
{
    const struct trainer_state *trainer = &admin->daemon->trainer;
    const struct update *update = &trainer->update;
    admin->settles = admin->order.op >= OP_JOIN && update->began_ns && !update->bracket_open && !update->may_go_on &&
                     !trainer->hold.paused && !trainer->hold.asleep;
    return STAGE_NEXT;
}

/* Takes them in turn, and those that serve before the others. */
static void choose_one(struct admin *admin)
{
    const struct fleet *fleet = admin->daemon->fleet;
    struct engine *chosen = NULL;
    for (size_t i = 0, first = admin->daemon->trainer.asked++; i < fleet->engine_count; i++) {
        struct engine *engine = fleet->engines[(first + i) % fleet->engine_count];
        bool serves = !engine_problem(engine) && !engine->suspect;
        if (engine_is_there(engine) && (serves || !chosen))
            chosen = engine;
        if (serves)
            break;
    }
    if (chosen)
        fanout_add(&admin->relay, chosen);
}

static size_t choose_all(struct admin *admin)
{
    struct trainer_state *trainer = &admin->daemon->trainer;
    const struct fleet *fleet = admin->daemon->fleet;
    enum admin_op op = admin->order.op;
    size_t withheld = 0;
    for (size_t i = 0; i < fleet->engine_count; i++) {
        struct engine *engine = fleet->engines[i];
        if (op == OP_RESUME && update_withholds_resume(trainer, engine)) {
            engine->weights->paused_by_us = true; /* so whatever mends its weights resumes it */
            withheld++;
        } else if (op == OP_RESUME && !engine_is_there(engine)) {
            engine->weights->paused_by_us |= trainer->hold.paused;
        } else if (engine_is_there(engine) && !fleet->discovery &&
                   !(op == OP_UNLOAD_ADAPTER && engine->weights->fence) &&
                   !(op == OP_LEAVE && trainer->group.len && !engines_have(&trainer->group, engine))) {
            fanout_add(&admin->relay, engine);
        }
    }
    if (op == OP_LEAVE)
        trainer->group.len = 0;
    return withheld;
}

static enum stage_result forward(struct admin *admin)
{
    const struct admin_request *order = &admin->order;
    size_t withheld = 0;
    if (order->op == OP_SETTLE)
        return STAGE_NEXT;
    if (order->op == OP_ABORT)
        aborts_mark(admin->daemon, order->json, str_is(http_path(&admin->message), "/abort_request"));
    if (order->op == OP_ASK_ONE)
        choose_one(admin);
    else if (!fanout_count(&admin->relay))
        withheld = choose_all(admin);
    if (withheld && !fanout_count(&admin->relay))
        return admin_refuse(admin, 502, "update_failed",
                            "no engine is resumed, since their weights may be half-loaded; see /tailgate/v1/status");
    if (order->op == OP_ABORT && !fanout_count(&admin->relay)) {
        admin->status = 200;
        buf_add_text(&admin->answer, "{}");
        return STAGE_NEXT;
    }
    if (!fanout_count(&admin->relay))
        return admin_refuse(admin, 503, "no_usable_replica", "no engine is up; see /tailgate/v1/status");
    bool get = strcmp(admin->message.method, "POST") != 0;
    struct fanout_request request = request_of(admin, get ? "GET" : "POST", http_target(&admin->message));
    request.body = buf_str(&admin->message.body);
    request.repeatable = order->op == OP_ASK_ONE;
    request.collective = order->op == OP_JOIN ||
                         (order->op == OP_LOAD && order->traits & TRAIT_COLLECTIVE && admin->daemon->trainer.group.len);
    fanout_start(&admin->relay, &request);
    return STAGE_STARTED;
}

/* An engine that is dying must not fail a call that any other could answer. */
static enum stage_result ask_another(struct admin *admin)
{
    const struct admin_call *failed = fanout_failure(&admin->relay);
    if (admin->order.op != OP_ASK_ONE || !failed || failed->outcome == HTTP_REPLIED ||
        admin->retries++ >= admin->daemon->options.retries)
        return STAGE_NEXT;
    prober_suspect(failed->engine);
    fanout_clear(&admin->relay);
    enum stage_result result = forward(admin);
    admin->stage -= result == STAGE_STARTED; /* so that this judges the next answer too */
    return result;
}

/* A call that is refused in one of the first stages has had no effect, so nothing is to be noted of it. */
#define STAGES_BEFORE_EFFECT 2

static const struct stage {
    enum stage_result (*run)(struct admin *admin);
    bool even_if_refused;
} stages[] = {
    /* clang-format off */
    {await_turn, false},
    {foresee_refusal, false},
    {group_measure, false},
    {group_lay_out, false},
    {hold_begin, false},
    {hold_drain, false},
    {update_journal, false},
    {update_choose, false},
    {update_close_old, false},
    {update_label_first, false},
    {update_note_labels, false},
    {settle_before, false},
    {undo_close, false},
    {undo_read_labels, false},
    {undo_relabel, false},
    {undo_finish, false},
    {update_verify, false},
    {update_settle, false},
    {forward, false},
    {ask_another, false},
    {update_note, true},
    {hold_note, true},
    {update_label_last, true},
    {settle_after, true},
    {undo_close, true},
    {undo_read_labels, true},
    {undo_relabel, true},
    {undo_finish, true},
    {update_verify, true},
    {update_settle, true},
    {hold_release, true},
    /* clang-format on */
};

static void admin_free(struct admin *admin)
{
    list_remove(&admin->daemon->trainer.calls, &admin->link);
    if (admin->journaling)
        fleet_journal(admin->daemon->fleet, NULL, NULL);
    timer_stop(&admin->timer);
    fanout_clear(&admin->relay);
    fanout_clear(&admin->aside);
    for (size_t i = 0; i < admin->measure_count; i++)
        sequence_stop(&admin->measures[i]);
    free(admin->measures);
    admin_request_free(&admin->order);
    http_message_free(&admin->message);
    buf_free(&admin->answer);
    free(admin);
}

static void finish(struct admin *admin)
{
    struct daemon *daemon = admin->daemon;
    struct trainer_state *trainer = &daemon->trainer;
    const struct admin_call *failed = fanout_failure(&admin->relay);
    if (failed && admin->order.op >= OP_JOIN)
        log_warn("a trainer's %.*s failed on %s: %s", STR_ARG(http_path(&admin->message)), failed->engine->url,
                 failed->problem);
    if (admin->exchange && admin->status)
        http_reply(admin->exchange, admin->status, HTTP_JSON, buf_str(&admin->answer));
    else if (admin->exchange)
        fanout_reply(&admin->relay, admin->exchange);
    if (admin->order.op >= OP_JOIN && trainer->update.began_ns && !trainer->hold.paused && !trainer->hold.asleep)
        timer_after(&trainer->idle, trainer->update.bracket_open && !update_was_refused(&trainer->update)
                                        ? daemon->options.sync.phase_timeout_ns
                                        : BUCKET_GAP_NS);
    admin_free(admin);
    daemon_poke(daemon);
}

void admin_continue(void *arg)
{
    struct admin *admin = arg;
    timer_stop(&admin->timer);
    if (admin->journaling)
        fleet_journal(admin->daemon->fleet, NULL, NULL);
    admin->journaling = false;
    while (admin->stage < COUNT_OF(stages)) {
        const struct stage *stage = &stages[admin->stage];
        enum stage_result result = admin->status && !stage->even_if_refused ? STAGE_NEXT : stage->run(admin);
        if (result == STAGE_AGAIN)
            timer_after(&admin->timer, AGAIN_NS);
        else
            admin->stage++;
        if (result != STAGE_NEXT)
            return;
        if (admin->status && admin->stage <= STAGES_BEFORE_EFFECT)
            break;
    }
    finish(admin);
}

static struct admin *admin_new(struct daemon *daemon)
{
    struct admin *admin = mem_zalloc(sizeof *admin);
    *admin = (struct admin){.daemon = daemon, .arrived_ns = clock_now()};
    timer_init(&admin->timer, daemon->base, admin_continue, admin);
    fanout_init(&admin->relay, daemon->base, admin_continue, admin);
    fanout_init(&admin->aside, daemon->base, admin_continue, admin);
    list_append(&daemon->trainer.calls, &admin->link);
    return admin;
}

static void on_gone(void *admin)
{
    ((struct admin *)admin)->exchange = NULL;
}

/* A daemon that is stopping still needs the resume, and the calls before it, to finish what it holds. */
void admin_route(void *arg, struct http_exchange *exchange)
{
    static const struct http_handler handler = {.gone = on_gone};
    struct daemon *daemon = arg;
    if ((daemon->stage != DRAINING || !daemon->trainer.hold.began_ns) && daemon_refuses_work(daemon, exchange))
        return;
    struct admin *admin = admin_new(daemon);
    admin->message = http_take_request(exchange);
    struct error error;
    if (!admin_request_read(admin_route_find(http_path(&admin->message)), &admin->message, &admin->order, &error)) {
        log_warn("a trainer's %.*s is refused: %s", STR_ARG(http_path(&admin->message)), error.text);
        http_reply_error(exchange, 400, "invalid_field", "%s", error.text);
        if (admin->order.op == OP_LOAD)
            update_spoil(&daemon->trainer.update);
        admin_free(admin);
        return;
    }
    admin->exchange = exchange;
    http_accept(exchange, &handler, admin);
    admin_continue(admin);
}

static void on_idle(void *arg)
{
    struct daemon *daemon = arg;
    if (trainer_is_calling(&daemon->trainer))
        return;
    struct admin *admin = admin_new(daemon);
    admin->order.op = OP_SETTLE;
    admin_continue(admin);
}

void trainer_init(struct daemon *daemon)
{
    timer_init(&daemon->trainer.idle, daemon->base, on_idle, daemon);
    timer_init(&daemon->trainer.warning, daemon->base, hold_warn, daemon);
}

void trainer_abandon(struct daemon *daemon)
{
    struct trainer_state *trainer = &daemon->trainer;
    LIST_FOR_EACH (admin, &trainer->calls, struct admin, link) {
        if (admin->exchange)
            http_reply_error(admin->exchange, 503, "shutting_down", "tailgate shut down before the call finished");
        admin_free(admin);
    }
    timer_stop(&trainer->idle);
    timer_stop(&trainer->warning);
    update_free(&trainer->update);
    hold_free(&trainer->hold);
    for (size_t i = 0; i < trainer->adapters.len / sizeof(char *); i++)
        free(((char **)trainer->adapters.ptr)[i]);
    buf_free(&trainer->adapters);
    buf_free(&trainer->counted);
    buf_free(&trainer->group);
    mem_replace(&trainer->version_of_first_base, NULL);
}
