#include "sync/managed/coordinator.h"

#include "base/backoff.h"
#include "sync/managed/driver.h"

#define FIRST_BACKOFF_NS SECOND
#define LAST_BACKOFF_NS (60 * SECOND)

/*
 * Engines are caught up only from files that are known, or can be taken, to be still that version. A saved version that
 * no engine has borne out may be that of a run which is over.
 */
static bool may_catch_up(const struct coordinator *coordinator)
{
    const struct updater *updater = coordinator->updater;
    const struct fleet_weights *weights = updater->fleet->weights;
    bool idle = !coordinator->sync && !coordinator->catch_up && !coordinator->plans.count && !updater->catch_up_bans;
    return updater->options.catch_up && idle && clock_now() >= coordinator->catch_up_due_ns && weights->managed &&
           weights->borne_out && weights->checkpoint.path && (weights->checkpoint.mark || !weights->checkpoint.reused);
}

static void on_timer(void *arg)
{
    struct coordinator *coordinator = arg;
    const struct fleet *fleet = coordinator->updater->fleet;
    timer_after(&coordinator->timer, fleet->options.poll_interval_ns);
    bool wanted = false;
    for (size_t i = 0; may_catch_up(coordinator) && !wanted && i < fleet->engine_count; i++)
        wanted = sync_would_catch_up(fleet->engines[i]);
    if (wanted)
        coordinator_start(coordinator, PURPOSE_CATCH_UP,
                          (struct sync_request){.version = mem_strdup(fleet->weights->version),
                                                .path = mem_strdup(fleet->weights->checkpoint.path)},
                          (struct manifest){0});
}

void coordinator_init(struct coordinator *coordinator, struct updater *updater, const struct sync_events *events,
                      void *arg)
{
    *coordinator = (struct coordinator){.updater = updater, .events = events, .arg = arg};
    timer_init(&coordinator->timer, updater->fleet->base, on_timer, coordinator);
    timer_soon(&coordinator->timer);
}

static void for_each_sync(struct coordinator *coordinator, void (*visit)(struct sync *sync))
{
    if (coordinator->catch_up)
        visit(coordinator->catch_up);
    if (coordinator->sync)
        visit(coordinator->sync);
    LIST_FOR_EACH (plan, &coordinator->plans, struct sync, link)
        visit(plan);
}

static void set_running(struct coordinator *coordinator, struct sync *sync, struct sync *catch_up)
{
    coordinator->sync = sync;
    coordinator->catch_up = catch_up;
    coordinator->updater->syncing_to = sync ? sync->request.version : NULL;
    coordinator->updater->catching_up = catch_up;
}

void coordinator_abandon(struct coordinator *coordinator)
{
    if (!coordinator->updater)
        return;
    timer_stop(&coordinator->timer);
    if (coordinator->sync || coordinator->catch_up)
        updater_cancel_journal(coordinator->updater);
    for_each_sync(coordinator, sync_free);
    coordinator->plans = (struct list){0};
    set_running(coordinator, NULL, NULL);
    manifest_free(&coordinator->manifest);
    mem_replace(&coordinator->missing_path, NULL);
}

static void on_finished(struct sync *sync, enum sync_outcome outcome)
{
    struct coordinator *coordinator = sync->coordinator;
    if (sync->purpose == PURPOSE_PLAN) {
        list_remove(&coordinator->plans, &sync->link);
        coordinator->events->planned(coordinator->arg, sync);
        return;
    }
    bool retry = sync->purpose == PURPOSE_CATCH_UP && outcome != SYNC_COMMITTED;
    coordinator->backoff_ns = retry ? backoff_next(coordinator->backoff_ns, FIRST_BACKOFF_NS, LAST_BACKOFF_NS) : 0;
    coordinator->catch_up_due_ns = clock_now() + coordinator->backoff_ns;
    set_running(coordinator, sync->purpose == PURPOSE_SYNC ? NULL : coordinator->sync, NULL);
    if (sync->purpose == PURPOSE_SYNC)
        coordinator->events->done(coordinator->arg, sync, outcome);
    else
        for_each_sync(coordinator, sync_begin);
    fleet_changed(sync->fleet);
}

struct sync *coordinator_start(struct coordinator *coordinator, enum sync_purpose purpose, struct sync_request request,
                               struct manifest manifest)
{
    struct sync *sync = sync_new(coordinator, purpose, request, manifest);
    sync->finished = on_finished;
    if (!coordinator->catch_up)
        sync_begin(sync);
    if (purpose == PURPOSE_PLAN)
        list_append(&coordinator->plans, &sync->link);
    else if (purpose == PURPOSE_SYNC)
        set_running(coordinator, sync, coordinator->catch_up);
    else
        set_running(coordinator, NULL, sync);
    return sync;
}

void coordinator_poke(struct coordinator *coordinator)
{
    if (coordinator->catch_up || coordinator->sync)
        sync_poke(coordinator->catch_up ? coordinator->catch_up : coordinator->sync);
}
