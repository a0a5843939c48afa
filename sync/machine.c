/*
 * Until a transfer begins, any failure aborts the whole sync and undoes the pauses. After that no engine can roll back,
 * so each goes on alone, and one that fails is never resumed: it could serve half-loaded weights.
 */
#include "sync/machine.h"

#include <assert.h>

const char *sync_phase_name(enum sync_phase phase)
{
    static const char *const names[] = {"check", "drain",  "journal", "pause",  "transfer",
                                        "flush", "verify", "resume",  "commit", "done"};
    return names[phase];
}

const char *member_result_name(enum member_result result)
{
    static const char *const names[] = {"untouched", "current", "absent", "updated", "failed", "unknown"};
    return names[result];
}

const char *sync_outcome_name(enum sync_outcome outcome)
{
    static const char *const names[] = {"committed", "aborted", "partially_committed", "failed_needs_restart",
                                        "unknown_transfer_state"};
    return names[outcome];
}

static size_t count_of(const struct sync_machine *machine, enum member_result result)
{
    size_t count = 0;
    for (size_t i = 0; i < machine->count; i++)
        count += machine->members[i].result == result;
    return count;
}

static void enter(struct sync_machine *machine, enum sync_phase phase)
{
    bool calls_engines = phase == PHASE_CHECK || (phase >= PHASE_PAUSE && phase <= PHASE_RESUME);
    machine->phase = phase;
    for (size_t i = 0; i < machine->count; i++) {
        struct sync_member *member = &machine->members[i];
        member->awaited = calls_engines && (member->result == MEMBER_UNTOUCHED || member->result == MEMBER_UPDATED);
        machine->awaited += member->awaited;
    }
}

void sync_machine_start(struct sync_machine *machine, struct sync_member *members, size_t count)
{
    *machine = (struct sync_machine){.members = members, .count = count};
    enter(machine, PHASE_CHECK);
}

void sync_machine_report(struct sync_machine *machine, size_t index, enum member_report report)
{
    struct sync_member *member = &machine->members[index];
    assert(member->awaited);
    member->awaited = false;
    machine->awaited--;
    if (report == REPORT_CURRENT || report == REPORT_ABSENT)
        member->result = report == REPORT_CURRENT ? MEMBER_CURRENT : MEMBER_ABSENT;
    else if (machine->phase < PHASE_TRANSFER || machine->aborted)
        machine->aborted |= report != REPORT_OK;
    else if (report == REPORT_OK)
        member->result = MEMBER_UPDATED;
    else
        member->result = report == REPORT_LOST && machine->phase == PHASE_TRANSFER ? MEMBER_UNKNOWN : MEMBER_FAILED;
}

void sync_machine_abort(struct sync_machine *machine)
{
    assert(machine->phase <= PHASE_JOURNAL);
    machine->aborted = true;
}

void sync_machine_advance(struct sync_machine *machine)
{
    assert(!machine->awaited && machine->phase != PHASE_DONE);
    enum sync_phase phase = machine->phase;
    if (phase == PHASE_CHECK && !count_of(machine, MEMBER_UNTOUCHED)) {
        machine->aborted = !count_of(machine, MEMBER_CURRENT);
        enter(machine, PHASE_DONE);
    } else if (machine->aborted && phase <= PHASE_PAUSE) {
        enter(machine, phase == PHASE_PAUSE ? PHASE_RESUME : phase == PHASE_JOURNAL ? PHASE_COMMIT : PHASE_DONE);
    } else {
        enter(machine, (enum sync_phase)(phase + 1));
    }
}

enum sync_outcome sync_machine_outcome(const struct sync_machine *machine)
{
    if (machine->aborted)
        return SYNC_ABORTED;
    size_t good = count_of(machine, MEMBER_UPDATED) + count_of(machine, MEMBER_CURRENT);
    if (good)
        return good == machine->count ? SYNC_COMMITTED : SYNC_PARTIALLY_COMMITTED;
    return count_of(machine, MEMBER_UNKNOWN) ? SYNC_UNKNOWN_TRANSFER_STATE : SYNC_FAILED_NEEDS_RESTART;
}
