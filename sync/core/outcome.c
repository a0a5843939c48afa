#include "sync/core/outcome.h"

const char *member_result_name(enum member_result result)
{
    static const char *const names[] = {"untouched", "current", "absent", "updated", "failed", "unknown", "untouched"};
    return names[result];
}

const char *sync_outcome_name(enum sync_outcome outcome)
{
    static const char *const names[] = {"committed", "aborted", "partially_committed", "failed_needs_restart",
                                        "unknown_transfer_state"};
    return names[outcome];
}

enum sync_outcome sync_outcome_of(size_t good, size_t wanted, bool any_unknown, bool aborted)
{
    if (good && !aborted)
        return good == wanted ? SYNC_COMMITTED : SYNC_PARTIALLY_COMMITTED;
    if (any_unknown)
        return SYNC_UNKNOWN_TRANSFER_STATE;
    return aborted ? SYNC_ABORTED : SYNC_FAILED_NEEDS_RESTART;
}
