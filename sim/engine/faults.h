/* Faults that a simulated engine can be told to have. docs/engines.md says what each does. */
#pragma once

#include "base/str.h"

enum fault {
    FAULT_DROP,
    FAULT_DROP_MIDWAY,
    FAULT_BUSY,
    FAULT_RATE_LIMIT,
    FAULT_ERROR,
    FAULT_DEAD,
    FAULT_HANG,
    FAULT_STALL,
    FAULT_FREEZE,
    FAULT_GARBLE,
    FAULT_RELOAD_FAILS,
    FAULT_RELOAD_HANGS,
    FAULTS,
};

/* How many more times each strikes. All zeros is none. */
struct faults {
    uint64_t left[FAULTS];
};

/* Reads a list such as "drop:2,stall". A fault without a count lasts. */
bool faults_parse(struct str text, struct faults *faults, struct error *error);

/* True if the fault is due, which uses one up. */
bool fault_strikes(struct faults *faults, enum fault fault);
