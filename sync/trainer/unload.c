/*
 * A trainer's unload of an adapter. An engine finishes the requests that it has accepted, so those that tailgate has
 * accepted end first. If the call cannot wait for them it is answered, and the adapter leaves once they have ended.
 */
#include "base/log.h"
#include "engines/fleet_state.h"
#include "sync/trainer/stages.h"

#define LOOK_NS (20 * MILLISECOND)

static uint64_t next_deadline(const struct trainer_state *trainer)
{
    uint64_t timeout_ns = trainer->updater->options.drain_timeout_ns;
    return timeout_ns ? clock_now() + timeout_ns : UINT64_MAX;
}

/* Time under a hold does not count against the requests, since they cannot run then. */
static bool may_leave(const struct trainer_state *trainer, struct adapter *adapter)
{
    const struct updater *updater = trainer->updater;
    if (!updater->events->adapter_users(updater->arg, adapter, USERS_FIND))
        return true;
    if (trainer->hold.began_ns)
        adapter->leave_by_ns = next_deadline(trainer);
    if (clock_now() < adapter->leave_by_ns)
        return false;
    log_warn("requests for the adapter %s did not finish within TAILGATE_DRAIN_TIMEOUT of its unload, and are aborted",
             adapter->name);
    updater->events->adapter_users(updater->arg, adapter, USERS_ABORT);
    return true;
}

static void remove_from_fleet(struct fleet *fleet, const char *name)
{
    adapter_remove(fleet, name);
    adapters_judge_all(fleet);
    fleet_save(fleet);
}

void unload_sweep(void *arg)
{
    struct trainer_state *trainer = arg;
    struct fleet *fleet = trainer->fleet;
    for (size_t i = fleet->adapters.loaded.count; i--;) {
        struct adapter *adapter = &fleet->adapters.loaded.items[i];
        if (!adapter->leaving_ns)
            continue;
        if (adapter->has_caller || fleet->adapters.changing || !may_leave(trainer, adapter))
            timer_after(&trainer->leaving, LOOK_NS);
        else
            remove_from_fleet(fleet, adapter->name);
    }
}

/* An adapter that was loaded around tailgate is taken in for as long as it has requests to wait for. */
enum stage_result unload_begin(struct trainer_call *call)
{
    struct trainer_state *trainer = call->trainer;
    struct adapter *adapter = adapter_find(trainer->fleet, call->request.adapter);
    struct adapter stranger = {.name = call->request.adapter, .leaving_ns = clock_now()};
    if (!adapter && !trainer->updater->events->adapter_users(trainer->updater->arg, &stranger, USERS_FIND))
        return STAGE_NEXT;
    if (!adapter) {
        adapter = adapter_put(trainer->fleet, stranger.name, STR_NONE, STR_NONE, STR_NONE);
        FOR_EACH_ENGINE (engine, trainer->fleet)
            adapter_copy_put(engine, stranger.name, UNKNOWN_LOAD);
    }
    if (!adapter->leaving_ns) {
        adapter->leaving_ns = stranger.leaving_ns;
        adapter->leave_by_ns = next_deadline(trainer);
    }
    adapter->has_caller = true;
    call->deadline_ns = clock_now() + trainer->updater->options.phase_timeout_ns;
    return STAGE_NEXT;
}

static void answer_for_engines(struct trainer_call *call)
{
    call->status = 200;
    call->answer.len = 0;
    buf_add_text(&call->answer, "{\"success\":true,\"deferred\":true}");
}

/* Under a hold the requests wait for the trainer, which may be waiting for this call. */
enum stage_result unload_await_users(struct trainer_call *call)
{
    struct trainer_state *trainer = call->trainer;
    struct adapter *adapter = adapter_find(trainer->fleet, call->request.adapter);
    if (!adapter || may_leave(trainer, adapter))
        return STAGE_NEXT;
    if (!trainer->hold.began_ns && !call_is_waited_for(call) && clock_now() < call->deadline_ns) {
        timer_after(&call->timer, LOOK_NS);
        return STAGE_AGAIN;
    }
    adapter->has_caller = false;
    timer_after(&trainer->leaving, LOOK_NS);
    fleet_save(trainer->fleet);
    log_info("the adapter %s will be unloaded once the requests that name it have ended", adapter->name);
    answer_for_engines(call);
    return STAGE_STOP;
}

enum stage_result unload_choose(struct trainer_call *call)
{
    const struct trainer_state *trainer = call->trainer;
    FOR_EACH_ENGINE (engine, trainer->fleet)
        if (adapter_may_go_to(trainer, engine))
            fanout_add(&call->relay, engine);
    return STAGE_NEXT;
}

/* The fleet is rid of an adapter that it knew, whatever the engines have said: any that still has it is told again. */
enum stage_result unload_note(struct trainer_call *call)
{
    struct fleet *fleet = call->trainer->fleet;
    const char *name = call->request.adapter;
    struct adapter *adapter = adapter_find(fleet, name);
    bool any_done = false, key_refused = false;
    FOR_EACH_CALL (sent, &call->relay) {
        any_done |= !sent->problem;
        key_refused |= sent->reply.status == 401 || sent->reply.status == 403;
        if (!sent->problem)
            adapter_copy_remove(sent->engine, name);
    }
    mem_replace(&fleet->adapters.changing, NULL);
    call->any_success_will_do = adapter;
    if (adapter && adapter->body && !any_done && key_refused) { /* The caller has no right to unload it. */
        adapter->leaving_ns = 0;
        adapter->has_caller = false;
    } else if (adapter || any_done) {
        if (!any_done && adapter->body)
            answer_for_engines(call);
        remove_from_fleet(fleet, name);
    }
    return call_journal(call);
}

/* A load of the same name comes after the requests for the old adapter, unless a hold keeps those from ending. */
enum stage_result unload_await_namesake(struct trainer_call *call)
{
    const struct adapter *adapter = adapter_find(call->trainer->fleet, call->request.adapter);
    if (!adapter || !adapter->leaving_ns || call->trainer->hold.began_ns ||
        clock_now() >= call->arrived_ns + call->trainer->updater->options.phase_timeout_ns)
        return STAGE_NEXT;
    timer_after(&call->timer, LOOK_NS);
    return STAGE_AGAIN;
}
