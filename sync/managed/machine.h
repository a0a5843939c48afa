/*
 * The course of one weight sync, without I/O. The driver carries out each phase and reports back; the machine says
 * which phase is next, who takes part in it, and what it all came to. The phases from the drain to the commit are a
 * round. A rolling sync has several, each with the members that the driver picks; any other has one.
 */
#pragma once

#include "base/util.h"

enum sync_phase {
    PHASE_CHECK,   /* while still serving */
    PHASE_DRAIN,   /* admission is closed from here on */
    PHASE_JOURNAL, /* on disk, the members are in doubt from here on */
    PHASE_PAUSE,
    PHASE_JOIN, /* this and PHASE_LEAVE only for the members of a collective */
    PHASE_TRANSFER,
    PHASE_FLUSH,
    PHASE_VERIFY,
    PHASE_LEAVE,
    PHASE_RESUME,
    PHASE_COMMIT,
    PHASE_DONE,
};

enum member_result {
    MEMBER_UNTOUCHED, /* so far, or because the sync was aborted */
    MEMBER_CURRENT,   /* it held this version already */
    MEMBER_ABSENT,    /* it was dead, and is left behind */
    MEMBER_UPDATED,
    MEMBER_FAILED,
    MEMBER_UNKNOWN, /* its transfer may still be running, or it may be stuck in a rendezvous */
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

enum member_report {
    REPORT_OK,
    REPORT_FAILED,
    REPORT_LOST,   /* the call went out, and no answer came */
    REPORT_SPARED, /* This is for PHASE_TRANSFER only. */
    REPORT_CURRENT,
    REPORT_ABSENT, /* this and the one above, in PHASE_CHECK only */
};

struct sync_member {
    enum member_result result;
    size_t
        unit; /* the index of a member. Those of one unit step together, so one that fails takes the others with it */
    bool joins, leaves; /* the driver sets these, `unit` and `was_fenced` */
    bool was_fenced;
    bool in_round;
    bool awaited; /* in this phase */
};

struct sync_machine {
    enum sync_phase phase;
    struct sync_member *members;
    size_t count, awaited;
    bool aborted;   /* before any weights were touched */
    bool publishes; /* its commit has work to do even if every member is current. The driver sets this */
    bool moved;     /* a round has updated some: there is no way back */
};

const char *sync_phase_name(enum sync_phase phase);
const char *member_result_name(enum member_result result);
const char *sync_outcome_name(enum sync_outcome outcome);

/* `members` outlives the machine. */
void sync_machine_start(struct sync_machine *machine, struct sync_member *members, size_t count);

/* For an awaited member. */
void sync_machine_report(struct sync_machine *machine, size_t index, enum member_report report);

/* In PHASE_DRAIN, for an untouched member. */
void sync_machine_pick(struct sync_machine *machine, size_t index);

/* False, with no effect, once weights may have been touched. */
bool sync_machine_abort(struct sync_machine *machine);

/* The transfer has ended, and what it loaded cannot be trusted. */
void sync_machine_distrust_round(struct sync_machine *machine);

/* The same for one member. */
void sync_machine_distrust(struct sync_member *member);

size_t sync_machine_count(const struct sync_machine *machine, enum member_result result);

/* Moves on, once no member is awaited. */
void sync_machine_advance(struct sync_machine *machine);

/* In PHASE_COMMIT: whether another round follows. */
bool sync_machine_goes_on(const struct sync_machine *machine);

/* From PHASE_COMMIT on. */
enum sync_outcome sync_machine_outcome(const struct sync_machine *machine);
