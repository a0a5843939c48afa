/* `auto` in front of simulated engines whose gauges count other clients' requests, stick, or are wrong. */
#include "base/settings.h"
#include "scheduler/sched.h"
#include "sim/offline/waves.h"
#include "tests/unit/lognormal.h"
#include "tests/unit/test.h"

#define WAVES 3
#define GROUPS 16
#define KV_TOKENS 200000
#define FOREIGN_REQUESTS 10

enum fault {
    SOUND,
    FOREIGN_MEMORY,
    USAGE_STUCK_HIGH,
    USAGE_STUCK_LOW,
    USAGE_WAVERS_HIGH,
    RUNNING_STUCK_HIGH,
    RUNNING_STUCK_LOW,
    COUNTER_STUCK,
    COUNTER_JUMPS,
    COUNTER_TOO_FAST,
    PAGE_FROZEN,
    FAULTS,
    PREFILLS_UNLISTED, /* As in SGLang, some calls that hold memory are listed as neither running nor waiting. */
    USAGE_LAGS,        /* As in SGLang, a sample now and then shows the usage of a moment when little was running. */
    SIZE_OVERSTATED,   /* The gauges are sound, but the engine has a quarter of the memory that it states. */
};

struct story {
    enum fault fault;    /* The first replica has it. */
    size_t replicas;     /* There are one or two. */
    uint32_t began, end; /* It lasts from the one second to the other, which is 0 for never. */
    uint64_t order;      /* of arrival */
};

struct ending {
    double seconds, last_wave_seconds, preemptions;
    double capacity, step_seconds; /* The scheduler believes these of the first replica. */
};

static const struct hardware hardware = {7e-3, 9e-6, 50e-9, 22e-6, KV_TOKENS, 256, {0, 0}};

static struct input generate(void)
{
    struct input input = {.wave_count = WAVES};
    uint64_t seed = 1, line = 0;
    for (uint32_t i = 0; i < WAVES * GROUPS; i++) {
        double level = lognormal(&seed, 2500, 0.4);
        struct turn turn = {.wave = input_label(&input, (struct str){&"abc"[i / GROUPS], 1}, 0),
                            .group = input_label(&input, (struct str){(char[]){'g', (char)(1 + i)}, 2}, 0),
                            .prompt_tokens = 100,
                            .max_tokens = 8000};
        for (; turn.sample < 8; turn.sample++) {
            turn.line = ++line;
            turn.output_tokens = (uint32_t)fmin(lognormal(&seed, level, 0.3) + 1, turn.max_tokens);
            input_add(&input, turn);
        }
    }
    return input;
}

static void falsify(struct replica_sample *sample, const struct replica_sample *last, enum fault fault, uint32_t second)
{
    switch (fault) {
    case FOREIGN_MEMORY:
        sample->kv_usage += 0.85;
        sample->running += FOREIGN_REQUESTS;
        break;
    case USAGE_STUCK_HIGH:
    case USAGE_STUCK_LOW:
        sample->kv_usage = fault == USAGE_STUCK_HIGH;
        break;
    case USAGE_WAVERS_HIGH:
        sample->kv_usage = 1 - second % 7 / 1000.0;
        break;
    case RUNNING_STUCK_HIGH:
    case RUNNING_STUCK_LOW:
        sample->running = fault == RUNNING_STUCK_HIGH ? 250 : 1;
        break;
    case PREFILLS_UNLISTED:
        sample->running = ceil(0.6 * sample->running);
        break;
    case USAGE_LAGS:
        sample->kv_usage = second % 5 ? sample->kv_usage : 0.01;
        break;
    case COUNTER_STUCK:
        sample->generated_total = last->generated_total;
        break;
    case COUNTER_JUMPS:
        sample->generated_total += 1e9;
        break;
    case COUNTER_TOO_FAST:
        sample->generated_total *= 20;
        break;
    case PAGE_FROZEN:
        *sample = *last;
        break;
    default:
        break;
    }
}

static void poll_engines(struct simulation *sim, const struct story *story, uint32_t second)
{
    for (size_t i = 0; i < story->replicas; i++) {
        struct modelled_engine *engine = &sim->engines[i];
        struct model *model = &engine->model;
        enum fault fault = !i && second >= story->began && (!story->end || second < story->end) ? story->fault : SOUND;
        double size = fault == SIZE_OVERSTATED ? KV_TOKENS / 4.0 : KV_TOKENS;
        model_advance(model, ns_to_seconds(sim->now_ns));
        model->hardware.kv_tokens = (uint32_t)(fault == FOREIGN_MEMORY ? 0.15 * size : size);
        struct replica_sample sample = {(double)model->running.count,
                                        (double)model->waiting.count,
                                        (double)model->kv_used / size,
                                        (double)model->generated_tokens,
                                        (double)model->preemptions,
                                        NAN,
                                        NAN,
                                        {0, 0, 0}};
        if (fault == FOREIGN_MEMORY)
            sample.generated_total += FOREIGN_REQUESTS * (double)model->steps;
        falsify(&sample, &engine->replica->sample, fault, second);
        sched_sample(sim->sched, sim->now_ns, engine->replica, &sample);
    }
    simulation_decide(sim);
    simulation_schedule(sim, &sim->trainer_wake, EVENT_WAKE, sim->now_ns + SECOND);
}

static struct ending run(const char *policy, struct story story)
{
    const struct hardware fleet[] = {hardware, hardware};
    struct simulation_options options = {.fleet = fleet,
                                         .replica_count = story.replicas,
                                         .cutting = CUT_BY_ABORT,
                                         .shares_prompts = true,
                                         .round_trip_ns = 4 * MILLISECOND};
    struct input input = generate();
    struct simulation *sim =
        simulation_new(&input, &options, policy_at(choice_find(policy_name, str_from(policy))), story.order, NULL);
    struct ending ending = {0};
    for (uint32_t i = 0, second = 0; i < WAVES; i++) {
        struct sent_wave *wave = simulation_send_wave(sim);
        while (wave->episodes_left) {
            if (!sim->trainer_wake.pending)
                poll_engines(sim, &story, second++);
            simulation_advance(sim);
        }
        ending.last_wave_seconds = ns_to_seconds(sim->now_ns) - ending.seconds;
        ending.seconds = ns_to_seconds(sim->now_ns);
        sent_wave_free(wave);
    }
    const struct replica *replica = sim->engines[0].replica;
    ending.preemptions = simulation_totals(sim).preemptions;
    ending.capacity = replica_capacity(replica);
    ending.step_seconds = step_seconds(&replica->fit.cost, 30, 60000);
    simulation_free(sim);
    input_free(&input);
    return ending;
}

TEST(no_fault_of_a_gauge_makes_auto_much_slower_than_fcfs)
{
    for (enum fault fault = SOUND; fault < FAULTS; fault++) {
        for (size_t replicas = 1; replicas <= 2; replicas++) {
            struct story story = {fault, replicas, .began = fault == FOREIGN_MEMORY ? 0 : 20};
            double ratio = run("auto", story).seconds / run("fcfs", story).seconds;
            if (ratio > (fault == USAGE_WAVERS_HIGH ? 1.25 : 1.15))
                fail_msg("fault %d on one of %zu replicas takes %.2f times as long", fault, replicas, ratio);
        }
    }
}

TEST(a_replica_whose_memory_others_hold_is_spared_if_there_is_another)
{
    struct story story = {FOREIGN_MEMORY, .replicas = 2};
    assert_true(run("auto", story).seconds < 0.8 * run("fcfs", story).seconds);
}

TEST(what_a_fault_has_taught_is_forgotten_when_it_ends)
{
    struct ending sound = run("auto", (struct story){SOUND, .replicas = 2});
    for (enum fault fault = SOUND + 1; fault < FAULTS; fault++) {
        struct ending ending = run("auto", (struct story){fault, 2, fault == FOREIGN_MEMORY ? 0 : 20, .end = 90});
        assert_near(ending.last_wave_seconds / sound.last_wave_seconds, 1, 0.06);
        assert_near(ending.capacity / KV_TOKENS, 1, 0.1);
        assert_near(ending.step_seconds / sound.step_seconds, 1, 0.08);
    }
}

TEST(costs_come_from_calls_while_those_contradict_the_counter)
{
    const enum fault faults[] = {RUNNING_STUCK_HIGH, COUNTER_TOO_FAST};
    double sound = run("auto", (struct story){SOUND, .replicas = 2}).step_seconds;
    for (size_t i = 0; i < COUNT_OF(faults); i++)
        for (struct story story = {faults[i], .replicas = 2}; story.order < 10; story.order++)
            assert_near(run("auto", story).step_seconds / sound, 1, 0.1);
}

TEST(a_memory_that_is_truly_smaller_than_stated_is_still_learned)
{
    struct story story = {SIZE_OVERSTATED, .replicas = 1};
    struct ending ending = run("auto", story);
    assert_near(ending.capacity / KV_TOKENS, 0.25, 0.03);
    assert_true(ending.preemptions < run("fcfs", story).preemptions / 10);
}

TEST(calls_that_an_engine_does_not_list_do_not_shrink_its_memory)
{
    assert_near(run("auto", (struct story){PREFILLS_UNLISTED, .replicas = 1}).capacity / KV_TOKENS, 1, 0.1);
}

TEST(one_low_usage_does_not_multiply_the_memory)
{
    struct ending ending = run("auto", (struct story){USAGE_LAGS, .replicas = 1});
    assert_true(ending.preemptions <= run("auto", (struct story){SOUND, .replicas = 1}).preemptions + 5);
    assert_near(ending.capacity / KV_TOKENS, 1, 0.1);
}

RUN_TESTS(cmocka_unit_test(one_low_usage_does_not_multiply_the_memory),
          cmocka_unit_test(calls_that_an_engine_does_not_list_do_not_shrink_its_memory),
          cmocka_unit_test(no_fault_of_a_gauge_makes_auto_much_slower_than_fcfs),
          cmocka_unit_test(a_replica_whose_memory_others_hold_is_spared_if_there_is_another),
          cmocka_unit_test(costs_come_from_calls_while_those_contradict_the_counter),
          cmocka_unit_test(what_a_fault_has_taught_is_forgotten_when_it_ends),
          cmocka_unit_test(a_memory_that_is_truly_smaller_than_stated_is_still_learned))
