/* Keeps admission closed for a trainer: through its pause, its sleep, or an update that came with neither. */
#include "base/json/write.h"
#include "base/log.h"
#include "dispatch/request/aborts.h"
#include "dispatch/request/spans.h"
#include "dispatch/routes/routes.h"
#include "engines/prober.h"
#include "sync/trainer/admin.h"

#include <stdlib.h>

#define MAX_CLIENT_BYTES 100
#define ABORT_WAIT_NS (10 * SECOND)

static const char *state_of(const struct trainer_state *trainer)
{
    const struct hold *hold = &trainer->hold;
    return !hold->quiet ? "draining" : hold->asleep ? "asleep" : hold->paused ? "paused" : "updating";
}

bool hold_explain(const struct daemon *daemon, struct buf *out)
{
    const struct trainer_state *trainer = &daemon->trainer;
    const struct hold *hold = &trainer->hold;
    if (!hold->began_ns)
        return false;
    buf_printf(out, "a trainer (%s) closed admission with %s %.1f s ago, and %zu requests wait: ", hold->client,
               hold->route, ns_to_seconds(clock_now() - hold->began_ns),
               daemon->sched->queued + daemon->sched->held.count);
    LIST_FOR_EACH (admin, &trainer->calls, struct admin, link) {
        FOR_EACH_CALL (call, &admin->relay) {
            if (call->call && admin->order.op >= OP_JOIN) {
                buf_printf(out, "%zu engines have yet to answer %.*s, among them %s", admin->relay.awaited,
                           STR_ARG(http_path(&admin->message)), call->engine->url);
                return true;
            }
        }
    }
    if (!hold->quiet)
        status_explain(daemon, out);
    else
        buf_printf(out, "it has yet to %s",
                   hold->asleep   ? "wake the engines"
                   : hold->paused ? "resume"
                                  : "finish its update");
    return true;
}

void hold_describe(const struct daemon *daemon, struct buf *json)
{
    const struct hold *hold = &daemon->trainer.hold;
    if (!hold->began_ns) {
        json_put_text(json, "trainer", NULL);
        return;
    }
    json_open_object(json, "trainer");
    json_put_text(json, "state", state_of(&daemon->trainer));
    json_put_text(json, "route", hold->route);
    json_put_text(json, "client", hold->client);
    json_put_number(json, "seconds", ns_to_seconds(clock_now() - hold->began_ns));
    json_close_object(json);
}

/* A trainer that shares the engines' GPUs has them sleep through each of its steps, however long. */
void hold_warn(void *arg)
{
    struct daemon *daemon = arg;
    struct buf text = {0};
    if ((!daemon->trainer.hold.asleep || daemon->requests.count) && hold_explain(daemon, &text))
        log_warn("%s", buf_text(&text));
    buf_free(&text);
    timer_after(&daemon->trainer.warning, daemon->options.trainer.pause_warning_ns);
}

static char *printable(struct str text)
{
    struct buf out = {0};
    buf_add_printable(&out, str_slice(text, 0, MIN(text.len, MAX_CLIENT_BYTES)));
    buf_text(&out);
    return out.ptr;
}

/* Whatever still waits, or comes back to wait, goes on after the hold. */
static void stop_waiting(struct daemon *daemon)
{
    daemon->trainer.hold.quiet = true;
    if (daemon->requests.count)
        gate_defer(daemon->sched, clock_now(), EARLIER_FREEZE, ANY_STALENESS);
    spans_freeze(daemon);
}

static bool is_all_sglang(const struct fleet *fleet)
{
    bool any = false;
    for (size_t i = 0; i < fleet->engine_count; i++) {
        if (engine_is_there(fleet->engines[i]) && fleet->engines[i]->capabilities.kind != &kind_sglang)
            return false;
        any |= engine_is_there(fleet->engines[i]);
    }
    return any;
}

enum stage_result hold_begin(struct admin *admin)
{
    struct daemon *daemon = admin->daemon;
    struct hold *hold = &daemon->trainer.hold;
    struct admin_request *order = &admin->order;
    bool first = !hold->began_ns;
    if (order->op < OP_PAUSE)
        return STAGE_NEXT;
    if (order->traits & TRAIT_SGLANG_ABORTS && is_all_sglang(daemon->fleet))
        order->quiesce = QUIESCE_ABORT;
    if (first) {
        struct str client = http_header(&admin->message, "user-agent");
        *hold = (struct hold){.began_ns = clock_now(),
                              .last_earlier_serial = daemon->sched->last_serial,
                              .route = printable(http_target(&admin->message)),
                              .client = printable(client.len ? client : STR("no User-Agent")),
                              .quiesce = order->quiesce};
        daemon->syncs.suspended++;
        gate_close(daemon->sched);
        if (daemon->options.trainer.pause_warning_ns)
            timer_after(&daemon->trainer.warning, daemon->options.trainer.pause_warning_ns);
    }
    /* An update's own abort does not reach what waits behind an engine's pause, so neither does it here. */
    if (order->quiesce == QUIESCE_ABORT && (first || order->op <= OP_SLEEP))
        aborts_mark_until(daemon, daemon->sched->last_serial);
    if (!hold->quiet && order->quiesce != QUIESCE_DRAIN)
        stop_waiting(daemon);
    daemon_poke(daemon);
    return STAGE_NEXT;
}

static bool has_earlier_work(const struct sched *sched)
{
    for (size_t lane = 0; lane < LANE_COUNT; lane++)
        if (sched->lanes[lane].queue.by_age.count && sched->lanes[lane].usable)
            return true;
    return sched->running;
}

enum stage_result hold_drain(struct admin *admin)
{
    struct daemon *daemon = admin->daemon;
    struct hold *hold = &daemon->trainer.hold;
    uint64_t timeout_ns = daemon->options.sync.drain_timeout_ns;
    if (admin->order.op < OP_PAUSE || hold->quiet)
        return STAGE_NEXT;
    bool waits = has_earlier_work(daemon->sched);
    if (waits && !hold->aborted_ns && timeout_ns && clock_now() >= hold->began_ns + timeout_ns) {
        struct buf holdouts = {0};
        status_explain(daemon, &holdouts);
        log_warn("%s has waited for TAILGATE_DRAIN_TIMEOUT, so earlier requests are aborted: %s", hold->route,
                 buf_text(&holdouts));
        buf_free(&holdouts);
        aborts_mark_until(daemon, hold->last_earlier_serial);
        hold->aborted_ns = clock_now();
    }
    if (waits && (!hold->aborted_ns || clock_now() < hold->aborted_ns + ABORT_WAIT_NS))
        return STAGE_AGAIN;
    for (size_t i = 0; waits && i < daemon->fleet->engine_count; i++)
        fleet_evict(daemon->fleet->engines[i], "it could not be aborted, and the weights are about to change");
    stop_waiting(daemon);
    return STAGE_NEXT;
}

/* A probe that is under way may have seen it still paused. */
static void note_running(struct engine *engine)
{
    if (engine->weights->updating || !engine_is_there(engine))
        return;
    prober_interrupt(engine);
    engine->health = HEALTH_ALIVE;
    engine_publish(engine);
    prober_refresh(engine);
}

static void note_pause(struct hold *hold, const struct fanout *relay)
{
    hold->unpaused.len = 0;
    FOR_EACH_CALL (call, relay) {
        hold->paused |= admin_call_may_have_acted(call);
        call->engine->weights->paused_by_us = false; /* the probes must not end this pause */
        call->engine->weights->stray_pause_ns = 0;
        if (call->problem)
            engines_add(&hold->unpaused, call->engine);
    }
}

enum stage_result hold_note(struct admin *admin)
{
    struct daemon *daemon = admin->daemon;
    struct hold *hold = &daemon->trainer.hold;
    const struct admin_request *order = &admin->order;
    bool succeeded = fanout_count(&admin->relay) && !fanout_failure(&admin->relay);
    if (succeeded && order->traits & TRAIT_FLUSHES) {
        hold->flushed = hold->began_ns;
        watch_flushed(&daemon->watch);
    }
    if (order->op == OP_PAUSE)
        note_pause(hold, &admin->relay);
    hold->paused &= order->op != OP_RESUME;
    if (order->op == OP_WAKE && succeeded)
        hold->asleep &= ~order->sleep;
    FOR_EACH_CALL (call, &admin->relay) {
        if (order->op == OP_SLEEP && admin_call_may_have_acted(call))
            hold->asleep |= order->sleep;
        if (order->op == OP_RESUME) /* the probes try again where it failed */
            call->engine->weights->paused_by_us = call->problem;
        if ((order->op == OP_RESUME || order->op == OP_WAKE) && !call->problem && hold->began_ns && !hold->paused &&
            !hold->asleep)
            note_running(call->engine);
    }
    return STAGE_NEXT;
}

void hold_free(struct hold *hold)
{
    free(hold->route);
    free(hold->client);
    buf_free(&hold->unpaused);
    *hold = (struct hold){0};
}

enum stage_result hold_release(struct admin *admin)
{
    struct daemon *daemon = admin->daemon;
    struct hold *hold = &daemon->trainer.hold;
    if (admin->order.op < OP_JOIN || !hold->began_ns || hold->paused || hold->asleep || daemon->trainer.update.began_ns)
        return STAGE_NEXT;
    gate_open(daemon->sched, clock_now(), hold->weights_changed);
    daemon->syncs.suspended--;
    timer_stop(&daemon->trainer.warning);
    hold_free(hold);
    daemon_poke(daemon);
    return STAGE_NEXT;
}
