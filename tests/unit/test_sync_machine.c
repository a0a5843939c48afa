#include "sync/managed/machine.h"
#include "test.h"

#define MEMBERS 2

struct mishap {
    enum sync_phase phase; /* PHASE_DONE for none */
    enum member_report report;
};

struct story {
    enum sync_outcome outcome;
    unsigned phases[MEMBERS]; /* a bit for each in which the member was called */
    enum member_result results[MEMBERS];
};

static struct story play(const struct mishap mishaps[MEMBERS])
{
    struct story story = {0};
    struct sync_member members[MEMBERS] = {0};
    struct sync_machine machine;
    for (sync_machine_start(&machine, members, MEMBERS); machine.phase != PHASE_DONE; sync_machine_advance(&machine)) {
        for (size_t i = 0; i < MEMBERS; i++) {
            members[i].joins = members[i].leaves = true;
            if (machine.phase == PHASE_DRAIN && members[i].result == MEMBER_UNTOUCHED)
                sync_machine_pick(&machine, i);
            if (!members[i].awaited)
                continue;
            story.phases[i] |= 1U << machine.phase;
            sync_machine_report(&machine, i, mishaps[i].phase == machine.phase ? mishaps[i].report : REPORT_OK);
        }
    }
    story.outcome = sync_machine_outcome(&machine);
    for (size_t i = 0; i < MEMBERS; i++)
        story.results[i] = members[i].result;
    return story;
}

TEST(outcomes)
{
    static const struct {
        struct mishap mishaps[MEMBERS];
        enum sync_outcome outcome;
    } cases[] = {
        {{{PHASE_DONE, REPORT_OK}, {PHASE_DONE, REPORT_OK}}, SYNC_COMMITTED},
        {{{PHASE_CHECK, REPORT_CURRENT}, {PHASE_CHECK, REPORT_CURRENT}}, SYNC_COMMITTED},
        {{{PHASE_CHECK, REPORT_ABSENT}, {PHASE_DONE, REPORT_OK}}, SYNC_PARTIALLY_COMMITTED},
        {{{PHASE_CHECK, REPORT_ABSENT}, {PHASE_CHECK, REPORT_ABSENT}}, SYNC_ABORTED},
        {{{PHASE_PAUSE, REPORT_LOST}, {PHASE_DONE, REPORT_OK}}, SYNC_ABORTED},
        {{{PHASE_TRANSFER, REPORT_LOST}, {PHASE_DONE, REPORT_OK}}, SYNC_PARTIALLY_COMMITTED},
        {{{PHASE_TRANSFER, REPORT_FAILED}, {PHASE_FLUSH, REPORT_LOST}}, SYNC_FAILED_NEEDS_RESTART},
        {{{PHASE_TRANSFER, REPORT_FAILED}, {PHASE_TRANSFER, REPORT_LOST}}, SYNC_UNKNOWN_TRANSFER_STATE},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_int_equal(play(cases[i].mishaps).outcome, cases[i].outcome);
}

static bool called(const struct story *story, size_t member, enum sync_phase phase)
{
    return story->phases[member] >> phase & 1;
}

TEST(whatever_fails_no_doubtful_member_is_resumed_and_no_sound_one_is_left_paused)
{
    for (int both = 0; both < 4 * (PHASE_DONE + 1) * (PHASE_DONE + 1); both++) {
        const struct mishap mishaps[] = {
            {(enum sync_phase)(both / 4 % (PHASE_DONE + 1)), both & 1 ? REPORT_LOST : REPORT_FAILED},
            {(enum sync_phase)(both / 4 / (PHASE_DONE + 1)), both & 2 ? REPORT_LOST : REPORT_FAILED}};
        struct story story = play(mishaps);
        for (size_t i = 0; i < MEMBERS; i++) {
            bool touched = called(&story, i, PHASE_TRANSFER);
            bool doubtful = touched && mishaps[i].phase >= PHASE_TRANSFER && mishaps[i].phase <= PHASE_LEAVE;
            bool stuck =
                mishaps[i].phase == PHASE_JOIN && mishaps[i].report == REPORT_LOST && called(&story, i, PHASE_JOIN);
            assert_int_equal(touched, story.results[i] != MEMBER_UNTOUCHED && !stuck);
            assert_false(touched && story.outcome == SYNC_ABORTED);
            assert_int_equal(called(&story, i, PHASE_RESUME), called(&story, i, PHASE_PAUSE) && !doubtful && !stuck);
            assert_int_equal(story.results[i] == MEMBER_UPDATED,
                             touched && !doubtful && mishaps[i].phase != PHASE_RESUME);
        }
    }
}

RUN_TESTS(cmocka_unit_test(outcomes),
          cmocka_unit_test(whatever_fails_no_doubtful_member_is_resumed_and_no_sound_one_is_left_paused))
