/* What `tailgate doctor` finds, and the checks that find it. No check changes anything, on an engine or on disk. */
#pragma once

#include "cli/config.h"

enum finding_level {
    FINDING_OK,
    FINDING_NOTE, /* something optional is off */
    FINDING_WARN, /* a run works, but worse */
    FINDING_FAIL, /* a run does not work */
    FINDING_LEVELS,
};

struct findings {
    struct buf list;    /* of the section in progress */
    const char *engine; /* whom the next findings are about, or NULL */
    size_t engine_count, counts[FINDING_LEVELS];
};

/* `fix` may be NULL. Engines with the same finding share one entry. */
void findings_add(struct findings *findings, enum finding_level level, const char *fix, const char *format, ...)
    PRINTF_LIKE(4, 5);

/* Prints what has been added since the last section. */
void findings_print_section(struct findings *findings, const char *title);

/* What the engines say of NCCL, for the check of this host's. */
struct fleet_nccl {
    bool wanted;        /* some engine is of a kind that can receive a broadcast */
    int release, other; /* as ncclGetVersion gives them: the first that an engine showed, and one that differs; or 0 */
};

/* `urls` is a list as in TAILGATE_ENGINES. */
struct fleet_nccl doctor_check_engines(struct findings *findings, const char *urls,
                                       const struct fleet_options *options);
void doctor_check_redis(struct findings *findings, const struct store_options *store);
void doctor_check_state_folder(struct findings *findings, const char *folder);
void doctor_check_limits(struct findings *findings);
void doctor_check_nccl(struct findings *findings, const struct sender_settings *sender, struct fleet_nccl fleet);
