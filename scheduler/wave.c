/* Sorts jobs into waves and groups, and saves the lengths of a wave that has ended. */
#include "scheduler/wave.h"

#include "base/hash.h"

#include <inttypes.h>
#include <stdlib.h>

#define SAVED_AT_ONCE 2048 /* Saving only so many groups at once keeps a large wave from holding up the caller. */

static uint64_t name_key(const char *name)
{
    return hash_str(str_from(name), 1);
}

static void set_state(struct waves *waves, struct wave *wave, enum wave_state state)
{
    list_remove(&waves->lists[wave->state], &wave->link);
    list_append(&waves->lists[state], &wave->link);
    wave->state = state;
}

static void wave_free(struct waves *waves, struct wave *wave)
{
    LIST_FOR_EACH (group, &wave->groups, struct group, link) {
        conversations_remove(&waves->conversations, group);
        free(group->name);
        free(group);
    }
    if (map_get(&waves->by_name, name_key(wave->name)) == wave)
        map_remove(&waves->by_name, name_key(wave->name));
    list_remove(&waves->lists[wave->state], &wave->link);
    map_free(&wave->groups_by_key);
    map_free_with_values(&wave->holders);
    wave_stats_free(&wave->stats);
    free(wave->name);
    free(wave);
}

void waves_free(struct waves *waves)
{
    for (size_t state = 0; state < COUNT_OF(waves->lists); state++)
        LIST_FOR_EACH (wave, &waves->lists[state], struct wave, link)
            wave_free(waves, wave);
    map_free(&waves->by_name);
    conversations_free(&waves->conversations);
}

/* Adds the lengths of at most `most` of an idle wave's groups to the history. True once all are saved. */
static bool save_lengths(struct waves *waves, struct wave *wave, size_t most)
{
    for (struct group *group; most && (group = wave->first_unsaved); most--) {
        wave->first_unsaved = LIST_AFTER(group, struct group, link);
        history_add(waves->history, group->mark.hash, &group->unsaved, group->saved_before);
        if (group->recurring_key)
            history_add(waves->history, group->recurring_key, &group->unsaved, group->saved_before);
        group->saved_before |= lengths_weight(&group->unsaved) > 0;
        group->unsaved = (struct lengths){0};
    }
    return !wave->first_unsaved;
}

void waves_hurry(struct waves *waves)
{
    LIST_FOR_EACH (wave, &waves->lists[WAVE_IDLE], struct wave, link) {
        save_lengths(waves, wave, SIZE_MAX);
        wave->ends_ns = 1;
    }
}

static struct wave *wave_new(struct waves *waves, const char *name)
{
    /* The new wave should find its forerunner in the history, however soon it comes. */
    struct wave *forerunner = LIST_LAST_OF(&waves->lists[WAVE_IDLE], struct wave, link);
    if (forerunner)
        save_lengths(waves, forerunner, SIZE_MAX);

    struct wave *wave = mem_zalloc(sizeof *wave);
    *wave = (struct wave){.serial = ++waves->last_serial, .epoch = waves->epoch, .named = name != NULL};
    wave->name = name ? mem_strdup(name) : mem_printf("%" PRIu64, wave->serial);
    list_append(&waves->lists[WAVE_ACTIVE], &wave->link);
    if (name)
        map_put(&waves->by_name, name_key(name), wave);
    else
        waves->current = wave;
    return wave;
}

static bool has_room(const struct waves *waves, const struct wave *wave)
{
    return wave && wave->stats.arrived < waves->max_jobs;
}

static struct wave *choose_wave(struct waves *waves, const char *name, const struct group *continued, uint64_t now_ns)
{
    if (name) {
        struct wave *wave = map_get(&waves->by_name, name_key(name));
        return has_room(waves, wave) ? wave : wave_new(waves, name);
    }
    struct wave *current = waves->current;
    if (current && current->state == WAVE_IDLE && now_ns >= current->ends_ns)
        waves->current = current = NULL;
    if (continued && has_room(waves, continued->wave)) {
        if (!current && !continued->wave->named && continued->wave->epoch == waves->epoch)
            waves->current = continued->wave;
        return continued->wave;
    }
    return has_room(waves, current) ? current : wave_new(waves, NULL);
}

void waves_read_history(const struct waves *waves, struct group *group)
{
    const struct lengths *known = history_find(waves->history, group->mark.hash);
    if (!known && group->recurring_key)
        known = history_find(waves->history, group->recurring_key);
    if (known && !group->running.count && lengths_weight(&group->evidence.siblings) == 0)
        group->evidence.history = *known;
}

static struct group *choose_group(struct waves *waves, struct wave *wave, const struct job_spec *spec,
                                  const struct prompt_mark *mark)
{
    const char *name = spec->group;
    uint64_t key = name ? name_key(name) : mark->hash;
    struct group *group = map_get(&wave->groups_by_key, key);
    if (group)
        return group;
    group = mem_zalloc(sizeof *group + waves->policy_bytes);
    *group = (struct group){.wave = wave, .mark = *mark, .shortest_tokens = UINT32_MAX};
    group->name = name ? mem_strdup(name) : mem_printf("%016" PRIx64, key);
    group->recurring_key = spec->group_recurs ? key : 0;
    waves_read_history(waves, group);
    map_put(&wave->groups_by_key, key, group);
    list_append(&wave->groups, &group->link);
    return group;
}

void waves_join(struct waves *waves, struct job *job, const struct job_spec *spec, uint64_t now_ns)
{
    struct group *continued = conversations_find(&waves->conversations, spec->prompt, &job->mark);
    struct wave *wave = choose_wave(waves, spec->wave, continued, now_ns);
    job->later_turn = continued != NULL;
    if (continued && continued->wave == wave && !spec->group)
        job->group = continued;
    else
        job->group = choose_group(waves, wave, spec, continued ? &continued->mark : &job->mark);
    job->sibling_index = job->group->arrived++;
    if (!job->sibling_index)
        job->group->prompt_tokens = spec->prompt_tokens;
    wave->live++;
    if (wave->state != WAVE_ACTIVE)
        set_state(waves, wave, WAVE_ACTIVE);
    wave_stats_arrive(&wave->stats, now_ns);
}

void waves_leave(struct waves *waves, struct job *job, uint64_t now_ns)
{
    struct wave *wave = job->group->wave;
    if (--wave->live == 0) {
        wave->ends_ns = now_ns + waves->gap_ns;
        wave->first_unsaved = LIST_FIRST_OF(&wave->groups, struct group, link);
        set_state(waves, wave, WAVE_IDLE);
    }
}

void waves_boundary(struct waves *waves)
{
    waves->current = NULL;
    waves->epoch++;
}

struct wave *waves_end_one(struct waves *waves, uint64_t now_ns)
{
    struct wave *wave = LIST_FIRST_OF(&waves->lists[WAVE_IDLE], struct wave, link);
    if (!wave || now_ns < wave->ends_ns || !save_lengths(waves, wave, SAVED_AT_ONCE))
        return NULL;
    if (waves->current == wave)
        waves->current = NULL;
    wave->revision++;
    set_state(waves, wave, WAVE_ENDED);
    if (waves->lists[WAVE_ENDED].count > ENDED_WAVES_KEPT)
        wave_free(waves, LIST_FIRST_OF(&waves->lists[WAVE_ENDED], struct wave, link));
    return wave;
}

uint64_t waves_wake_ns(const struct waves *waves)
{
    const struct wave *wave = LIST_FIRST_OF(&waves->lists[WAVE_IDLE], struct wave, link);
    return wave ? wave->ends_ns : 0;
}
