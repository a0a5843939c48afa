/* What an update comes to, for each engine and as a whole. No I/O. */
#pragma once

#include "base/util.h"

enum member_result {
    MEMBER_UNTOUCHED, /* The update has not reached it yet, or was aborted. */
    MEMBER_CURRENT,   /* It held this version already. */
    MEMBER_ABSENT,    /* It was dead, and is left behind. */
    MEMBER_UPDATED,
    MEMBER_FAILED,
    MEMBER_UNKNOWN, /* Its transfer may still be running, or it may be stuck in a rendezvous. */
    MEMBER_SPARED,  /* Its round reached the transfer, and left its weights as they were. Callers see "untouched". */
};

enum sync_outcome {
    SYNC_COMMITTED,
    SYNC_ABORTED,
    SYNC_PARTIALLY_COMMITTED,
    SYNC_FAILED_NEEDS_RESTART,
    SYNC_UNKNOWN_TRANSFER_STATE,
    SYNC_OUTCOMES
};

const char *member_result_name(enum member_result result);
const char *sync_outcome_name(enum sync_outcome outcome);

/* `good` of the `wanted` engines hold the version. `any_unknown` says that some result is MEMBER_UNKNOWN. */
enum sync_outcome sync_outcome_of(size_t good, size_t wanted, bool any_unknown, bool aborted);
