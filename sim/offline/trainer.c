/*
 * Step k trains version k on wave k. Then the trainer starts the sync to version k + 1, sends one more wave, and waits
 * for the sync's answer. The gate is driven as sync/managed/drain.c and sync/managed/commit.c drive it: rounds run one
 * at a time, each with all the replicas that are free by then.
 */
#include "sim/offline/trainer.h"

#include "sim/offline/state.h"

#define WARM_UP_PASSES 2 /* of a wave through the trainer's queue */

static void pass_time(struct replay *r, uint64_t ns)
{
    replay_schedule(r, &r->trainer_wake, EVENT_WAKE, r->now_ns + ns);
    while (r->trainer_wake.pending)
        replay_turn(r);
}

static bool drain_is_over(const struct sched *s)
{
    for (size_t i = 0; i < s->replica_count; i++)
        if (gate_awaits(s, s->replicas[i], false))
            return false;
    return !queue_oldest(&s->lanes[0].queue);
}

/* Pauses the engines of the next round, and returns how many they are. */
static size_t begin_round(struct replay *r, uint32_t version)
{
    bool over = drain_is_over(r->sched);
    size_t count = 0;
    for (size_t i = 0; i < r->options->replica_count; i++) {
        struct replay_engine *engine = &r->engines[i];
        if (engine->version != version && (over || (engine->replica->leaving && !engine->replica->in_flight))) {
            replay_set_paused(r, engine, true);
            count++;
        }
    }
    return count;
}

static void end_round(struct replay *r, uint32_t version)
{
    for (size_t i = 0; i < r->options->replica_count; i++) {
        struct replay_engine *engine = &r->engines[i];
        if (!engine->model.frozen)
            continue;
        replay_load_weights(engine, version);
        replay_set_paused(r, engine, false);
        if (r->sched->gate.rolling)
            gate_mark_updated(r->sched, r->now_ns, engine->replica);
    }
}

static void sync_to(struct replay *r, uint32_t version, enum sync_mode mode, uint64_t transfer_ns)
{
    gate_close(r->sched);
    if (mode == MODE_ROLLING)
        gate_roll(r->sched);
    else if (mode != MODE_DRAIN)
        gate_defer(r->sched, r->now_ns, mode == MODE_CARRY ? EARLIER_CUT : EARLIER_FREEZE, ANY_STALENESS);
    for (size_t left = r->options->replica_count, count; left; left -= count) {
        replay_decide(r);
        while (!(count = begin_round(r, version)))
            replay_turn(r);
        waves_hurry(&r->sched->waves);
        pass_time(r, transfer_ns);
        end_round(r, version);
    }
    gate_open(r->sched, r->now_ns, true);
    replay_decide(r);
}

static void count_wave(struct training *sum, const struct replay_wave *wave, uint32_t step)
{
    sum->steps++;
    sum->samples += (double)wave->episode_count;
    sum->tokens += wave->tokens;
    sum->mixed_samples += (double)wave->mixed_episodes;
    sum->staleness_sum += step * wave->tokens - wave->version_sum;
    sum->worst_staleness = MAX(sum->worst_staleness, step - wave->oldest_version);
}

void replay_train(const struct input *input, const struct replay_options *options, const struct trainer *trainer,
                  const struct policy *policy, enum sync_mode mode, uint64_t shuffle, struct training *sum)
{
    struct replay *r = replay_new(input, options, policy, shuffle, NULL);
    struct list waves = {0};
    while (waves.count <= trainer->look_ahead)
        list_append(&waves, &replay_send_wave(r)->link);
    uint32_t warm_up = WARM_UP_PASSES * (trainer->look_ahead + 1);
    for (uint32_t step = 0; step < warm_up + trainer->steps; step++) {
        struct replay_wave *wave = CONTAINER_OF(waves.first, struct replay_wave, link);
        struct wave_outcome before = replay_totals(r);
        while (wave->episodes_left)
            replay_turn(r);
        pass_time(r, trainer->train_ns);
        list_append(&waves, &replay_send_wave(r)->link); /* its first request arrives after the gate has closed */
        sync_to(r, step + 1, mode, trainer->transfer_ns);
        if (step >= warm_up) {
            struct wave_outcome after = replay_totals(r);
            outcome_add(&after, &before, -1);
            outcome_add(&sum->fleet, &after, 1);
            count_wave(sum, wave, step);
        }
        list_remove(&waves, &wave->link);
        replay_wave_free(wave);
    }
    replay_free(r);
    LIST_FOR_EACH (wave, &waves, struct replay_wave, link)
        replay_wave_free(wave);
}
