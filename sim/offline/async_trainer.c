/*
 * Step k trains version k on the batch of groups that finished first, and syncs to version k + 1. All the while a group
 * that finishes is replaced at once, unless a whole batch already waits: a slow trainer holds the fleet back, or its
 * groups would age without end.
 */
#include "sim/offline/async_trainer.h"

#include "sim/offline/trainer.h"
#include "sim/offline/waves.h"

#define WARM_UP_TURNOVERS 2

struct loop {
    struct simulation *sim;
    const struct trainer *trainer;
    struct list in_flight, finished;
};

uint32_t async_steps_to_turn_over(const struct trainer *trainer)
{
    return 1 + (trainer->groups_in_flight + trainer->batch_groups - 1) / trainer->batch_groups;
}

static void top_up(struct loop *loop)
{
    size_t batch = loop->trainer->batch_groups, surplus = loop->finished.count - MIN(loop->finished.count, batch);
    while (loop->in_flight.count + surplus < loop->trainer->groups_in_flight)
        list_append(&loop->in_flight, &simulation_send_group(loop->sim)->link);
}

static void on_finished(void *arg, struct sent_wave *group)
{
    struct loop *loop = arg;
    list_remove(&loop->in_flight, &group->link);
    list_append(&loop->finished, &group->link);
    top_up(loop);
}

static void take_batch(struct loop *loop, uint32_t version, struct async_training *sum)
{
    while (loop->finished.count < loop->trainer->batch_groups)
        simulation_advance(loop->sim);
    uint32_t left = loop->trainer->batch_groups;
    LIST_FOR_EACH (group, &loop->finished, struct sent_wave, link) {
        if (left-- == 0)
            break;
        uint32_t staleness = version - group->oldest_version;
        double samples = (double)group->episode_count;
        sum->samples += samples;
        sum->staleness_sum += samples * staleness;
        sum->samples_past_limit += staleness > loop->trainer->staleness_limit ? samples : 0;
        sum->worst_staleness = MAX(sum->worst_staleness, staleness);
        list_remove(&loop->finished, &group->link);
        sent_wave_free(group);
    }
    top_up(loop);
}

static void run_step(struct loop *loop, uint32_t version, struct async_training *sum)
{
    const struct trainer *trainer = loop->trainer;
    struct wave_outcome before = simulation_totals(loop->sim);
    take_batch(loop, version, sum);
    simulation_pass_time(loop->sim, trainer->train_ns);
    simulation_sync(loop->sim, version + 1, (enum sync_mode)__builtin_ctz(trainer->modes), trainer->transfer_ns);
    struct wave_outcome after = simulation_totals(loop->sim);
    outcome_add(&after, &before, -1);
    outcome_add(&sum->fleet, &after, 1);
}

static void free_groups(const struct list *groups)
{
    LIST_FOR_EACH (group, groups, struct sent_wave, link)
        sent_wave_free(group);
}

void simulate_async_training(const struct input *input, const struct simulation_options *options,
                             const struct trainer *trainer, const struct policy *policy, uint64_t shuffle,
                             struct async_training *sum, struct buf *records)
{
    struct simulation *sim = simulation_new(input, options, policy, shuffle, records);
    struct loop loop = {.sim = sim, .trainer = trainer};
    sim->on_finished = on_finished;
    sim->finished_arg = &loop;
    if (shuffle)
        sim->turns_sent = input_group_end(input, random_next(&sim->shuffle) % input->turns.count);
    top_up(&loop);
    struct async_training unmeasured = {0};
    uint32_t warm_up = WARM_UP_TURNOVERS * async_steps_to_turn_over(trainer);
    for (uint32_t version = 0; version < warm_up + trainer->training_steps; version++)
        run_step(&loop, version, version < warm_up ? &unmeasured : sum);
    simulation_free(sim);
    free_groups(&loop.in_flight);
    free_groups(&loop.finished);
}
