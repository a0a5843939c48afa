#include "trace/store/backend.h"

#include "base/log.h"

#define QUIET_NS (2 * SECOND) /* A store that loses some records and writes others has a problem all the while. */

static void on_quiet(void *store)
{
    store_set_problem(store, NULL);
}

void store_init(struct store *store, struct event_base *base)
{
    timer_init(&store->quiet, base, on_quiet, store);
}

void store_set_problem(struct store *store, const char *problem)
{
    timer_stop(&store->quiet);
    if (!problem && store->dropped_ns && clock_now() < store->dropped_ns + QUIET_NS) {
        timer_at(&store->quiet, store->dropped_ns + QUIET_NS);
        return;
    }
    if (problem && !store->status.problem)
        log_warn("traces are not being stored, and generation goes on: %s", problem);
    else if (!problem && store->status.problem)
        log_info("traces are being stored again; %llu records have been dropped since start-up",
                 (unsigned long long)store->status.dropped);
    if (problem)
        error_set(&store->problem, "%s", problem);
    store->status.problem = problem ? store->problem.text : NULL;
}

void store_count_dropped(struct store *store, uint64_t count)
{
    store->status.dropped += count;
    store->dropped_ns = count ? clock_now() : store->dropped_ns;
}
