/* Sends the input's waves to the scheduler. */
#include "base/hash.h"
#include "sim/offline/state.h"

#include <stdlib.h>

#define ARRIVALS_PER_TURN 32 /* of the daemon's event loop */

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
static void schedule_arrivals(struct replay *r, struct replay_wave *wave, const struct turn *first,
                              const struct turn *end)
{
    uint64_t *shuffle = &r->shuffle;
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
    struct episode *episodes = mem_zalloc(count * sizeof *episodes);
    for (size_t i = 0, group_index = 0; i < count; i++) {
        group_index += i && arrivals[i].opening != arrivals[i - 1].opening;
        episodes[i] = (struct episode){.wave = wave,
                                       .first_version = UINT32_MAX,
                                       .first = arrivals[i].turn,
                                       .turn = arrivals[i].turn,
                                       .group_index = group_index,
                                       .shared_tokens = arrivals[i].opening->prompt_tokens};
        double share = (double)(i - i % ARRIVALS_PER_TURN) / (double)count;
        replay_schedule(r, &episodes[i].travel, EVENT_ARRIVE,
                        r->now_ns + (uint64_t)(share * (double)r->options->arrival_ns));
    }
    free(arrivals);
    wave->episodes = episodes;
    wave->episode_count = wave->episodes_left = count;
}

struct replay_wave *replay_send_wave(struct replay *r)
{
    size_t count = input_count(r->input), first = r->turns_sent % count, end = input_wave_end(r->input, first);
    const struct turn *turns = input_turns(r->input);
    struct replay_wave *wave = mem_zalloc(sizeof *wave);
    *wave = (struct replay_wave){.lap = r->turns_sent / count, .key = 1 + r->turns_sent, .oldest_version = UINT32_MAX};
    const char *name = turns[first].wave->text;
    wave->name = wave->lap ? mem_printf("%s, lap %zu", name, wave->lap) : mem_strdup(name);
    r->turns_sent += end - first;
    schedule_arrivals(r, wave, turns + first, turns + end);
    return wave;
}

void replay_wave_free(struct replay_wave *wave)
{
    free(wave->episodes);
    free(wave->name);
    free(wave);
}

void outcome_add(struct wave_outcome *into, const struct wave_outcome *from, double weight)
{
    into->seconds += weight * from->seconds;
    into->calls += weight * from->calls;
    into->preemptions += weight * from->preemptions;
    into->prefilled_tokens += weight * from->prefilled_tokens;
    into->generated_tokens += weight * from->generated_tokens;
    into->idle_seconds += weight * from->idle_seconds;
}

void replay_run(const struct input *input, const struct replay_options *options, const struct policy *policy,
                uint64_t shuffle, struct wave_outcome *outcomes, struct buf *records)
{
    struct replay *r = replay_new(input, options, policy, shuffle, records);
    for (size_t i = 0; i < input->wave_count; i++) {
        struct wave_outcome before = replay_totals(r);
        struct replay_wave *wave = replay_send_wave(r);
        while (wave->episodes_left)
            replay_turn(r);
        outcomes[i] = replay_totals(r);
        outcome_add(&outcomes[i], &before, -1);
        while (r->sched->waves.lists[WAVE_IDLE].count)
            replay_turn(r);
        replay_wave_free(wave);
    }
    replay_free(r);
}
