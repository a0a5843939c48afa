#include "sync/managed/coordinator.h"

#include "sync/managed/driver.h"

#define FIRST_BACKOFF_NS SECOND
#define LAST_BACKOFF_NS (60 * SECOND)

const char *escalation_name(int escalation)
{
    return (const char *const[]){"cancel_sync", "carry", "abort_requests", NULL}[escalation];
}

/*
 * Only from files that are known, or can be taken, to be still that version. A saved version that no engine has borne
 * out may be that of a run which is over.
 */
static bool may_catch_up(const struct coordinator *coordinator)
{
    const struct fleet *fleet = coordinator->fleet;
    return coordinator->options.catch_up && !coordinator->sync && !coordinator->catch_up && !coordinator->plans.count &&
           !coordinator->suspended && clock_now() >= coordinator->catch_up_due_ns && fleet->weights->managed &&
           fleet->weights->path && fleet->weights->borne_out &&
           (fleet->weights->path_mark || !fleet->weights->path_reused);
}

static void on_timer(void *arg)
{
    struct coordinator *coordinator = arg;
    const struct fleet *fleet = coordinator->fleet;
    timer_after(&coordinator->timer, fleet->options.poll_interval_ns);
    bool wanted = false;
    for (size_t i = 0; may_catch_up(coordinator) && !wanted && i < fleet->engine_count; i++)
        wanted = sync_would_catch_up(fleet->engines[i]);
    if (wanted)
        coordinator_start(coordinator, PURPOSE_CATCH_UP,
                          (struct sync_request){.version = mem_strdup(fleet->weights->version),
                                                .path = mem_strdup(fleet->weights->path)},
                          (struct manifest){0});
}

void coordinator_init(struct coordinator *coordinator, struct fleet *fleet, const struct sync_options *options,
                      const struct sync_events *events, void *arg)
{
    *coordinator = (struct coordinator){.fleet = fleet, .options = *options, .events = events, .arg = arg};
    coordinator->disk = worker_new(fleet->base);
    timer_init(&coordinator->timer, fleet->base, on_timer, coordinator);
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

void coordinator_abandon(struct coordinator *coordinator)
{
    if (!coordinator->fleet)
        return;
    timer_stop(&coordinator->timer);
    for_each_sync(coordinator, sync_abandon);
}

void coordinator_free(struct coordinator *coordinator)
{
    worker_free(coordinator->disk);
    for_each_sync(coordinator, sync_free);
    manifest_free(&coordinator->manifest);
    mem_replace(&coordinator->missing_path, NULL);
}

struct sync *coordinator_start(struct coordinator *coordinator, enum sync_purpose purpose, struct sync_request request,
                               struct manifest manifest)
{
    struct sync *sync = sync_new(coordinator, purpose, request, manifest);
    if (!coordinator->catch_up)
        sync_begin(sync);
    if (purpose == PURPOSE_PLAN)
        list_append(&coordinator->plans, &sync->link);
    else
        *(purpose == PURPOSE_SYNC ? &coordinator->sync : &coordinator->catch_up) = sync;
    return sync;
}

void coordinator_poke(struct coordinator *coordinator)
{
    if (coordinator->catch_up || coordinator->sync)
        drain_poke(coordinator->catch_up ? coordinator->catch_up : coordinator->sync);
}

void coordinator_forget(struct coordinator *coordinator, const struct sync *sync, enum sync_outcome outcome)
{
    if (sync->purpose == PURPOSE_PLAN) {
        list_remove(&coordinator->plans, (struct link *)&sync->link);
        return;
    }
    bool retry = sync->purpose == PURPOSE_CATCH_UP && outcome != SYNC_COMMITTED;
    coordinator->backoff_ns = retry ? MIN(MAX(2 * coordinator->backoff_ns, FIRST_BACKOFF_NS), LAST_BACKOFF_NS) : 0;
    coordinator->catch_up_due_ns = clock_now() + coordinator->backoff_ns;
    if (sync->purpose == PURPOSE_SYNC) {
        coordinator->sync = NULL;
        return;
    }
    coordinator->catch_up = NULL;
    for_each_sync(coordinator, sync_begin);
}
