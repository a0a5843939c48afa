#include "trace/store/backend.h"

#include "base/log.h"

void store_set_problem(struct store *store, const char *problem)
{
    if (problem && !store->status.problem)
        log_warn("traces are not being stored, and generation goes on: %s", problem);
    else if (!problem && store->status.problem)
        log_info("traces are being stored again; %llu records have been dropped since start-up",
                 (unsigned long long)store->status.dropped);
    if (problem)
        error_set(&store->problem, "%s", problem);
    store->status.problem = problem ? store->problem.text : NULL;
}
