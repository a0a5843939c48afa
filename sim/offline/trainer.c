/*
 * Training step k trains version k on wave k. Then the trainer starts the sync to version k + 1, sends one more wave,
 * and waits for the sync's answer. The gate is driven as a managed sync drives it: rounds run one at a time, each with
 * all the replicas that are free by then.
 */
#include "sim/offline/trainer.h"

#include "sim/offline/waves.h"

#define WARM_UP_PASSES 2 /* measuring begins once every wave that is out has been replaced so many times */

void simulation_pass_time(struct simulation *sim, uint64_t ns)
{
    simulation_schedule(sim, &sim->trainer_wake, EVENT_WAKE, sim->now_ns + ns);
    while (sim->trainer_wake.pending)
        simulation_advance(sim);
}

static bool drain_is_over(const struct sched *s)
{
    for (size_t i = 0; i < s->replica_count; i++)
        if (gate_awaits(s, s->replicas[i], false))
            return false;
    return !queue_oldest(&s->lanes[0].queue);
}

/* Pauses the engines of the next round, and returns how many they are. */
static size_t begin_round(struct simulation *sim, uint32_t version)
{
    bool over = drain_is_over(sim->sched);
    size_t count = 0;
    for (size_t i = 0; i < sim->options->replica_count; i++) {
        struct modelled_engine *engine = &sim->engines[i];
        if (engine->version != version && (over || (engine->replica->leaving && !engine->replica->in_flight))) {
            simulation_set_paused(sim, engine, true);
            count++;
        }
    }
    return count;
}

static void end_round(struct simulation *sim, uint32_t version)
{
    for (size_t i = 0; i < sim->options->replica_count; i++) {
        struct modelled_engine *engine = &sim->engines[i];
        if (!engine->model.frozen)
            continue;
        simulation_load_weights(engine, version);
        simulation_set_paused(sim, engine, false);
        if (sim->sched->gate.rolling)
            gate_mark_updated(sim->sched, sim->now_ns, engine->replica);
    }
}

void simulation_sync(struct simulation *sim, uint32_t version, enum sync_mode mode, uint64_t transfer_ns)
{
    gate_close(sim->sched);
    if (mode == MODE_ROLLING)
        gate_roll(sim->sched);
    else if (mode != MODE_DRAIN)
        gate_defer(sim->sched, sim->now_ns, mode == MODE_CARRY ? EARLIER_CUT : EARLIER_FREEZE, ANY_STALENESS);
    for (size_t left = sim->options->replica_count, count; left; left -= count) {
        simulation_decide(sim);
        while (!(count = begin_round(sim, version)))
            simulation_advance(sim);
        waves_hurry(&sim->sched->waves);
        simulation_pass_time(sim, transfer_ns);
        end_round(sim, version);
    }
    gate_open(sim->sched, sim->now_ns, true);
    simulation_decide(sim);
}

static void count_wave(struct training *sum, const struct sent_wave *wave, uint32_t version)
{
    sum->training_steps++;
    sum->samples += (double)wave->episode_count;
    sum->tokens += wave->tokens;
    sum->mixed_samples += (double)wave->mixed_episodes;
    sum->staleness_sum += version * wave->tokens - wave->version_sum;
    sum->worst_staleness = MAX(sum->worst_staleness, version - wave->oldest_version);
}

void simulate_training(const struct input *input, const struct simulation_options *options,
                       const struct trainer *trainer, const struct policy *policy, enum sync_mode mode,
                       uint64_t shuffle, struct training *sum)
{
    struct simulation *sim = simulation_new(input, options, policy, shuffle, NULL);
    struct list waves = {0};
    while (waves.count <= trainer->look_ahead)
        list_append(&waves, &simulation_send_wave(sim)->link);
    uint32_t warm_up = WARM_UP_PASSES * (trainer->look_ahead + 1);
    for (uint32_t version = 0; version < warm_up + trainer->training_steps; version++) {
        struct sent_wave *wave = CONTAINER_OF(waves.first, struct sent_wave, link);
        struct wave_outcome before = simulation_totals(sim);
        while (wave->episodes_left)
            simulation_advance(sim);
        simulation_pass_time(sim, trainer->train_ns);
        list_append(&waves, &simulation_send_wave(sim)->link); /* its first request arrives after the gate has closed */
        simulation_sync(sim, version + 1, mode, trainer->transfer_ns);
        if (version >= warm_up) {
            struct wave_outcome after = simulation_totals(sim);
            outcome_add(&after, &before, -1);
            outcome_add(&sum->fleet, &after, 1);
            count_wave(sum, wave, version);
        }
        list_remove(&waves, &wave->link);
        sent_wave_free(wave);
    }
    simulation_free(sim);
    LIST_FOR_EACH (wave, &waves, struct sent_wave, link)
        sent_wave_free(wave);
}
