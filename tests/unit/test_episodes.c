/*
 * Episodes on a simulated clock: how turns are recognised, and which are withheld. A small agent loop plays against the
 * modelled engines. It can take its turns in step, and tell its episodes apart by session or not at all.
 */
#include "base/settings.h"
#include "scheduler/auto/episode_rank.h"
#include "scheduler/sched.h"
#include "scheduler/withholding.h"
#include "sim/model.h"
#include "tests/unit/lognormal.h"
#include "tests/unit/test.h"

#include <stdio.h>

#define REPLICAS 2
#define SIBLINGS 4
#define MOST_AGENTS 128
#define MOST_TURNS 40
#define TICK_NS (20 * MILLISECOND)
#define TURN_BYTES 64
#define PROMPT_TOKENS 1000
#define RESULT_TOKENS 800

struct setup {
    size_t agents;
    uint32_t kv_tokens;
    double tool_seconds;
    uint64_t max_withhold_ns;
    uint32_t slots; /* 0 for 256 */
    bool in_step, unnamed, forgets_prefixes, never_fitted, evaluation;
};

struct agent {
    struct job job;
    struct sequence sequence;
    uint64_t seed, returns_ns, serial;
    uint32_t turn, turns, context_tokens, output_tokens;
    int64_t precedence;
    uint64_t prompt[MOST_TURNS][TURN_BYTES / sizeof(uint64_t)];
};

static struct {
    struct setup setup;
    struct history history;
    struct sched *sched;
    struct model models[REPLICAS];
    struct agent agents[MOST_AGENTS];
    uint64_t now, laps;
    size_t left, waves_ended;
    uint64_t needed_tokens, withheld_turns, longest_withheld_ns;
} t;

static int stop(void **state)
{
    (void)state;
    sched_free(t.sched);
    history_free(&t.history);
    for (size_t i = 0; i < REPLICAS; i++)
        model_free(&t.models[i]);
    memset(&t, 0, sizeof t);
    return 0;
}

static void set_replicas(enum availability availability)
{
    struct replica_spec spec = {.availability = availability,
                                .lanes = 1,
                                .slots = t.setup.slots ? t.setup.slots : 256,
                                .kv_tokens = t.setup.kv_tokens,
                                .forgets_prefixes = t.setup.forgets_prefixes};
    for (size_t i = 0; i < REPLICAS; i++)
        sched_set_replica(t.sched, t.now, t.sched->replicas[i], spec);
}

static void start(struct setup setup)
{
    stop(NULL);
    t.setup = setup;
    t.now = SECOND;
    t.history = (struct history){.capacity = 1000, .decay = 0.5};
    struct sched_options options = {.policy = choice_find(policy_name, STR("auto")),
                                    .wave_max_requests = 100000,
                                    .wave_gap_ns = 100 * MILLISECOND,
                                    .max_withhold_ns = setup.max_withhold_ns};
    t.sched = sched_new(&options, &t.history, 0);
    for (size_t i = 0; i < REPLICAS; i++) {
        model_init(&t.models[i], (struct hardware){7e-3, 9e-6, 50e-9, 22e-6, setup.kv_tokens, 256, {0, 0}});
        sched_add_replica(t.sched);
    }
    set_replicas(REPLICA_OPEN);
}

static void submit(struct agent *agent)
{
    char session[32];
    snprintf(session, sizeof session, "%td", agent - t.agents);
    uint32_t added = agent->turn ? RESULT_TOKENS : PROMPT_TOKENS;
    agent->context_tokens += added;
    t.needed_tokens += added;
    agent->returns_ns = 0;
    struct job_spec spec = {.prompt = {(const char *)agent->prompt, (size_t)(agent->turn + 1) * TURN_BYTES},
                            .session = t.setup.unnamed ? NULL : session,
                            .precedence = agent->precedence,
                            .evaluation = t.setup.evaluation,
                            .width = 1,
                            .prompt_tokens = agent->context_tokens,
                            .max_tokens = 4000};
    sched_submit(t.sched, t.now, &agent->job, &spec);
    if (!agent->turn)
        agent->serial = agent->job.episode_serial;
    assert_int_equal(agent->job.episode_serial, agent->serial);
    assert_int_equal(agent->job.turn, agent->turn);
}

static void end_turn(struct agent *agent)
{
    uint64_t *next_block = agent->prompt[++agent->turn];
    next_block[0] = random_next(&agent->seed);
    struct job_result result = {.output_tokens = agent->output_tokens,
                                .answer = {(const char *)next_block, sizeof *next_block}};
    t.withheld_turns += agent->job.withheld_ns > 0;
    t.longest_withheld_ns = MAX(t.longest_withheld_ns, agent->job.withheld_ns);
    sched_end(t.sched, t.now, &agent->job, &result);
    agent->context_tokens += agent->output_tokens;
    if (agent->turn == agent->turns)
        t.left--;
    else
        agent->returns_ns = t.now + (uint64_t)(lognormal(&agent->seed, t.setup.tool_seconds, 0.7) * SECOND);
}

static void decide(void)
{
    for (struct decision decision; sched_next(t.sched, t.now, &decision);) {
        t.waves_ended += decision.kind == DECIDE_WAVE_ENDED;
        if (decision.kind != DECIDE_SEND)
            continue;
        struct agent *agent = CONTAINER_OF(decision.job, struct agent, job);
        agent->output_tokens = (uint32_t)lognormal(&agent->seed, 120, 0.5) + 2;
        agent->sequence = (struct sequence){.prompt_tokens = agent->context_tokens,
                                            .wanted_tokens = agent->output_tokens,
                                            .own_key = t.laps * MOST_AGENTS + (uint64_t)(agent - t.agents)};
        model_add(&t.models[agent->job.replica->id], &agent->sequence);
    }
}

static void tick(void)
{
    t.now += TICK_NS;
    for (size_t i = 0; i < REPLICAS; i++) {
        struct model *model = &t.models[i];
        model_advance(model, ns_to_seconds(t.now));
        for (struct sequence *done; (done = model_take_finished(model));)
            end_turn(CONTAINER_OF(done, struct agent, sequence));
        struct replica_sample sample = {.running = (double)model->running.count,
                                        .waiting = (double)model->waiting.count,
                                        .kv_usage = (double)model->kv_used / model->hardware.kv_tokens,
                                        .generated_total = (double)model->generated_tokens};
        if (t.now % SECOND == 0)
            sched_sample(t.sched, t.now, t.sched->replicas[i], &sample);
        if (t.setup.never_fitted)
            t.sched->replicas[i]->fit = (struct cost_fit){0};
    }
    bool at_barrier = t.setup.in_step && t.sched->running + t.sched->queued;
    for (size_t i = 0; t.setup.in_step && i < t.setup.agents; i++)
        at_barrier |= t.agents[i].returns_ns > t.now;
    for (size_t i = 0; i < t.setup.agents && !at_barrier; i++)
        if (t.agents[i].returns_ns && t.agents[i].returns_ns <= t.now)
            submit(&t.agents[i]);
    decide();
}

/* Every wave has the same prompts. The episodes of each fourth prompt have three times the turns of the others'. */
static void begin_wave(uint64_t stagger_ns)
{
    t.laps++;
    t.left = t.setup.agents;
    for (size_t i = 0; i < t.setup.agents; i++) {
        struct agent *agent = &t.agents[i];
        *agent = (struct agent){.seed = (t.laps * MOST_AGENTS + i) << 32, .returns_ns = t.now + i * stagger_ns};
        agent->turns = (uint32_t)fmin(lognormal(&agent->seed, i / SIBLINGS % 4 == 3 ? 24 : 8, 0.15), MOST_TURNS - 1);
        agent->prompt[0][0] = 1 + i / SIBLINGS;
    }
}

/* Returns the seconds that the rest of the wave takes. */
static double finish_wave(void)
{
    uint64_t began = t.now;
    while (t.left) {
        require(t.now - began < 5000 * SECOND);
        tick();
    }
    return ns_to_seconds(t.now - began);
}

static double play(struct setup setup)
{
    start(setup);
    begin_wave(0);
    return finish_wave();
}

static double prefill_over_needed(void)
{
    return (double)(t.models[0].prefilled_tokens + t.models[1].prefilled_tokens) / (double)t.needed_tokens;
}

static struct setup without_holding(struct setup setup)
{
    setup.max_withhold_ns = 0;
    return setup;
}

static void play_until_withheld(struct setup setup)
{
    start(setup);
    begin_wave(0);
    while (t.sched->withheld < 20) {
        require(t.left);
        tick();
    }
}

static const struct setup crowded = {MOST_AGENTS, 150000, 0.5, .max_withhold_ns = USUAL_MAX_WITHHOLD_NS};

TEST(holding_back_saves_prefills_and_time_with_or_without_sessions)
{
    for (int unnamed = 0; unnamed < 2; unnamed++) {
        struct setup setup = crowded;
        setup.unnamed = unnamed;
        double unheld_seconds = play(without_holding(setup)), unheld_prefill = prefill_over_needed();
        assert_int_equal(t.withheld_turns, 0);
        assert_true(play(setup) < 0.85 * unheld_seconds);
        assert_true(prefill_over_needed() < 0.5 * unheld_prefill);
    }
}

TEST(holding_back_does_not_wait_for_a_fit_of_the_costs)
{
    struct setup setup = crowded;
    setup.never_fitted = true;
    play(without_holding(setup));
    double unheld_prefill = prefill_over_needed();
    play(setup);
    assert_true(prefill_over_needed() < 0.5 * unheld_prefill);
}

TEST(nothing_is_withheld_where_all_fits_or_nothing_is_cached)
{
    struct setup roomy = crowded, uncached = crowded;
    roomy.kv_tokens = 2000000;
    play(roomy);
    assert_int_equal(t.withheld_turns, 0);
    uncached.forgets_prefixes = true;
    play(uncached);
    assert_int_equal(t.withheld_turns, 0);
}

TEST(slow_tools_and_trainers_that_take_turns_in_step_lose_next_to_nothing)
{
    struct setup slow = crowded, in_step = crowded;
    slow.tool_seconds = 20;
    assert_true(play(slow) < 1.03 * play(without_holding(slow)));
    in_step.in_step = true;
    assert_true(play(in_step) < 1.03 * play(without_holding(in_step)));
}

TEST(where_slots_are_scarcer_than_memory_turns_still_find_their_contexts)
{
    struct setup few_slots = {MOST_AGENTS, 900000, 0.01, .max_withhold_ns = USUAL_MAX_WITHHOLD_NS, .slots = 16};
    double unheld_seconds = play(without_holding(few_slots)), unheld_prefill = prefill_over_needed();
    assert_true(play(few_slots) < 1.03 * unheld_seconds);
    assert_true(prefill_over_needed() < 1.1 * unheld_prefill);
}

TEST(no_turn_is_withheld_past_the_limit)
{
    play(crowded);
    assert_true(t.longest_withheld_ns > 10 * SECOND);
    start(crowded);
    sched_limit_withholding(t.sched, 5 * SECOND);
    begin_wave(0);
    finish_wave();
    assert_true(t.longest_withheld_ns <= 5 * SECOND + TICK_NS && t.sched->overlong_holds > 0);
}

TEST(a_sync_or_a_dead_fleet_ends_every_hold)
{
    play_until_withheld(crowded);
    uint32_t queued = t.sched->queued;
    gate_close(t.sched);
    assert_true(t.sched->withheld == 0 && t.sched->queued == queued);
    gate_open(t.sched, t.now, true);
    finish_wave();

    play_until_withheld(crowded);
    set_replicas(REPLICA_DOWN);
    decide();
    assert_int_equal(t.sched->withheld, 0);
    set_replicas(REPLICA_OPEN);
    finish_wave();
}

TEST(a_withheld_turn_can_be_cancelled)
{
    play_until_withheld(crowded);
    for (const struct job *job; (job = withholding_oldest(t.sched)); t.left--)
        sched_end(t.sched, t.now, (struct job *)job, &(struct job_result){.ending = JOB_ABORTED});
    finish_wave();
    assert_int_equal(t.sched->withheld + t.sched->queued + t.sched->running, 0);
}

TEST(episodes_with_priority_wait_least)
{
    start(crowded);
    begin_wave(0);
    for (size_t i = 0; i < MOST_AGENTS; i += 16)
        t.agents[i].precedence = -1;
    uint64_t longest_ns = 0;
    while (t.left) {
        tick();
        for (size_t i = 0; i < MOST_AGENTS; i += 16)
            longest_ns = MAX(longest_ns, t.agents[i].job.withheld_ns);
    }
    assert_true(longest_ns < t.longest_withheld_ns / 5);
}

TEST(prompts_whose_episodes_were_long_go_first_when_they_come_again)
{
    play(crowded);
    while (!t.waves_ended)
        tick();
    begin_wave(0);
    tick();
    size_t right = 0, pairs = 0;
    for (size_t i = (size_t)3 * SIBLINGS; i < MOST_AGENTS; i += (size_t)4 * SIBLINGS)
        for (size_t j = 0; j < MOST_AGENTS; j += (size_t)4 * SIBLINGS, pairs++)
            right += episode_outranks(t.sched, t.agents[i].job.episode, t.agents[j].job.episode, 1, t.now);
    assert_true(right >= pairs * 9 / 10);
}

TEST(a_step_is_one_wave_though_its_episodes_start_apart_and_all_sit_in_tools)
{
    start((struct setup){8, 2000000, 6, .max_withhold_ns = USUAL_MAX_WITHHOLD_NS});
    for (size_t wave = 1; wave <= 2; wave++) {
        begin_wave(3 * SECOND);
        finish_wave();
        assert_int_equal(t.sched->waves.last_serial, wave);
        assert_int_equal(t.waves_ended, wave - 1);
        while (t.waves_ended < wave)
            tick();
    }
    assert_near(t.sched->waves.episodes.forecast.tool_seconds, 6 * exp(0.7 * 0.7 / 2), 2.5);
}

TEST(a_wave_ends_at_once_when_all_its_sessions_are_finished)
{
    play((struct setup){4, 2000000, 6, .max_withhold_ns = USUAL_MAX_WITHHOLD_NS});
    const char *sessions[] = {"0", "1", "2", "unknown", "3"};
    for (size_t i = 0; i < COUNT_OF(sessions); i++) {
        t.now += SECOND;
        decide();
        assert_int_equal(t.waves_ended, 0);
        sched_finish_session(t.sched, sessions[i]);
    }
    decide();
    assert_int_equal(t.waves_ended, 1);
}

TEST(steps_of_single_turns_come_apart_though_sessions_name_them_and_no_sync_comes)
{
    start((struct setup){8, 2000000, 6, .max_withhold_ns = USUAL_MAX_WITHHOLD_NS});
    for (uint64_t step = 0, began = t.now; step < 12; step++) {
        while (t.now < began + step * 10 * SECOND)
            tick();
        uint64_t before = t.sched->waves.last_serial;
        begin_wave(0);
        for (size_t i = 0; i < t.setup.agents; i++) {
            t.agents[i].turns = 1;
            t.agents[i].prompt[0][1] = step;
        }
        finish_wave();
        if (step >= 7) {
            assert_int_equal(t.sched->waves.last_serial, before + 1);
            assert_int_equal(t.waves_ended, before);
        }
    }
}

TEST(an_evaluation_with_many_turns_does_not_pass_for_single_ones)
{
    start((struct setup){8, 2000000, 6, .max_withhold_ns = USUAL_MAX_WITHHOLD_NS, .evaluation = true});
    begin_wave(0);
    finish_wave();
    while (!t.waves_ended)
        tick();
    t.setup.evaluation = false;
    begin_wave(3 * SECOND);
    finish_wave();
    assert_int_equal(t.sched->waves.last_serial, 2);
    assert_int_equal(t.waves_ended, 1);
}

RUN_TESTS(cmocka_unit_test_teardown(holding_back_saves_prefills_and_time_with_or_without_sessions, stop),
          cmocka_unit_test_teardown(holding_back_does_not_wait_for_a_fit_of_the_costs, stop),
          cmocka_unit_test_teardown(nothing_is_withheld_where_all_fits_or_nothing_is_cached, stop),
          cmocka_unit_test_teardown(slow_tools_and_trainers_that_take_turns_in_step_lose_next_to_nothing, stop),
          cmocka_unit_test_teardown(where_slots_are_scarcer_than_memory_turns_still_find_their_contexts, stop),
          cmocka_unit_test_teardown(no_turn_is_withheld_past_the_limit, stop),
          cmocka_unit_test_teardown(a_sync_or_a_dead_fleet_ends_every_hold, stop),
          cmocka_unit_test_teardown(a_withheld_turn_can_be_cancelled, stop),
          cmocka_unit_test_teardown(episodes_with_priority_wait_least, stop),
          cmocka_unit_test_teardown(prompts_whose_episodes_were_long_go_first_when_they_come_again, stop),
          cmocka_unit_test_teardown(a_step_is_one_wave_though_its_episodes_start_apart_and_all_sit_in_tools, stop),
          cmocka_unit_test_teardown(a_wave_ends_at_once_when_all_its_sessions_are_finished, stop),
          cmocka_unit_test_teardown(steps_of_single_turns_come_apart_though_sessions_name_them_and_no_sync_comes, stop),
          cmocka_unit_test_teardown(an_evaluation_with_many_turns_does_not_pass_for_single_ones, stop))
