/* Turns each wave of the input into arrivals, in the input's order or a shuffled one. */
#include "sim/offline/waves.h"

#include "base/hash.h"

#include <stdlib.h>

#define ARRIVALS_AT_ONCE 32 /* the daemon's event loop reads about so many in one pass */

struct arrival {
    uint64_t group_place, key;
    const struct turn *turn, *opening;
};

static int compare_arrivals(const void *left, const void *right)
{
    const struct arrival *a = left, *b = right;
    if (a->group_place != b->group_place)
        return a->group_place < b->group_place ? -1 : 1;
    return (a->key > b->key) - (a->key < b->key);
}

/* Groups arrive one after another, as trainers send them. */
static void schedule_arrivals(struct simulation *sim, struct sent_wave *wave, const struct turn *first,
                              const struct turn *end)
{
    uint64_t *shuffle = &sim->shuffle;
    struct arrival *arrivals = mem_zalloc((size_t)(end - first) * sizeof *arrivals), next = {0};
    size_t count = 0;
    for (const struct turn *turn = first; turn < end; turn++) {
        next.turn = turn;
        next.key = *shuffle ? random_next(shuffle) : count;
        if (turn == first || turn->group != turn[-1].group)
            next = (struct arrival){*shuffle ? random_next(shuffle) : count, next.key, turn, turn};
        if (turn == first || !same_sample(turn, turn - 1))
            arrivals[count++] = next;
    }
    qsort(arrivals, count, sizeof *arrivals, compare_arrivals);
    struct rollout *episodes = mem_zalloc(count * sizeof *episodes);
    for (size_t i = 0, group_index = sim->groups_sent; i < count; i++) {
        group_index += i && arrivals[i].opening != arrivals[i - 1].opening;
        episodes[i] = (struct rollout){.wave = wave,
                                       .first_version = UINT32_MAX,
                                       .first = arrivals[i].turn,
                                       .turn = arrivals[i].turn,
                                       .group_index = group_index,
                                       .shared_tokens = arrivals[i].opening->prompt_tokens};
        double share = (double)(wave->name ? i - i % ARRIVALS_AT_ONCE : i) / (double)count;
        simulation_schedule(sim, &episodes[i].travel, EVENT_ARRIVE,
                            sim->now_ns + (uint64_t)(share * (double)sim->options->arrival_ns));
    }
    free(arrivals);
    wave->episodes = episodes;
    wave->episode_count = wave->episodes_left = count;
}

static struct sent_wave *send_next(struct simulation *sim, bool whole_wave)
{
    size_t count = sim->input->turns.count, first = sim->turns_sent % count;
    size_t end = whole_wave ? input_wave_end(sim->input, first) : input_group_end(sim->input, first);
    const struct turn *turns = sim->input->turns.items;
    struct sent_wave *wave = mem_zalloc(sizeof *wave);
    *wave =
        (struct sent_wave){.lap = sim->turns_sent / count, .key = 1 + sim->turns_sent, .oldest_version = UINT32_MAX};
    const char *name = turns[first].wave->text;
    if (whole_wave)
        wave->name = wave->lap ? mem_printf("%s, lap %zu", name, wave->lap) : mem_strdup(name);
    else
        wave->group_name = mem_printf("%zu: %s", sim->groups_sent, turns[first].group->text);
    sim->turns_sent += end - first;
    schedule_arrivals(sim, wave, turns + first, turns + end);
    sim->groups_sent += !whole_wave;
    return wave;
}

struct sent_wave *simulation_send_wave(struct simulation *sim)
{
    return send_next(sim, true);
}

struct sent_wave *simulation_send_group(struct simulation *sim)
{
    return send_next(sim, false);
}

void sent_wave_free(struct sent_wave *wave)
{
    for (size_t i = 0; i < wave->episode_count; i++)
        VEC_FREE(&wave->episodes[i].placements);
    free(wave->episodes);
    free(wave->group_name);
    free(wave->name);
    free(wave);
}

void simulate_waves(const struct input *input, const struct simulation_options *options, const struct policy *policy,
                    uint64_t shuffle, struct wave_outcome *outcomes, struct buf *records)
{
    struct simulation *sim = simulation_new(input, options, policy, shuffle, records);
    for (size_t i = 0; i < input->wave_count; i++) {
        struct wave_outcome before = simulation_totals(sim);
        struct sent_wave *wave = simulation_send_wave(sim);
        while (wave->episodes_left)
            simulation_advance(sim);
        outcomes[i] = simulation_totals(sim);
        outcome_add(&outcomes[i], &before, -1);
        while (sim->sched->waves.lists[WAVE_IDLE].count)
            simulation_advance(sim);
        sent_wave_free(wave);
    }
    simulation_free(sim);
}
