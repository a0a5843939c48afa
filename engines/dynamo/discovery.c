#include "engines/dynamo/discovery.h"

const char *discovery_doubt(const struct engine *engine)
{
    static const char *const doubts[] = {NULL, "Dynamo's own probe of it fails", "Dynamo does not list it",
                                         "it has restarted, or changed"};
    return engine->worker ? doubts[engine->worker->standing] : NULL;
}

void discovery_await(struct discovery_waiter *waiter, struct discovery *discovery, void (*done)(void *arg), void *arg)
{
    *waiter = (struct discovery_waiter){.discovery = discovery, .since_ns = clock_now(), .done = done, .arg = arg};
    list_append(&discovery->waiters, &waiter->link);
    if (!discovery->call.call && discovery->frontend.asked)
        timer_soon(&discovery->timer);
}

void discovery_cancel(struct discovery_waiter *waiter)
{
    if (waiter->discovery)
        list_remove(&waiter->discovery->waiters, &waiter->link);
    waiter->discovery = NULL;
}
