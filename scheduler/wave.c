/* Sorts jobs into waves and groups, and saves the lengths of a wave that has ended. */
#include "scheduler/wave.h"

#include "base/hash.h"

#include <inttypes.h>
#include <stdlib.h>

#define SAVED_AT_ONCE 2048 /* Saving only so many groups at once keeps a large wave from holding up the caller. */

#define TURNS_SALT \
    0x7475726e73 /* The history has the turns of a prompt's episodes under its key with these bits flipped. */

#define LATER_TURN_ROOM 4 /* Later turns may fill their wave to so many times its limit. */
#define IDLE_WAVES_COMPARED 16
#define ACTIVE_WAVES_SEARCHED 16

/* A group is late if the fleet has ended this share as many first turns as its wave has taken, since that began. */
#define LATE_PACE 0.5
#define LEAST_LATE_GROUPS 4
#define LATE_GROUP_SHARE 0.25

/* A wave whose episodes are in tools still takes new ones if this share is open, or the last came so recently. */
#define OPEN_SHARE 0.3
#define RECENT_SHARE 0.5

static uint64_t name_key(const char *name)
{
    return hash_str(str_from(name), 1);
}

static uint64_t wave_key(const char *name, bool evaluation)
{
    return name_key(name) + evaluation;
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
        LIST_FOR_EACH (episode, &group->episodes, struct episode, group_link)
            episodes_forget(&waves->episodes, episode);
        conversations_remove(&waves->conversations, group);
        free(group->name);
        free(group);
    }
    if (map_get(&waves->by_name, wave_key(wave->name, wave->evaluation)) == wave)
        map_remove(&waves->by_name, wave_key(wave->name, wave->evaluation));
    if (waves->previous[wave->evaluation] == wave)
        waves->previous[wave->evaluation] = NULL;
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
    episodes_free(&waves->episodes);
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

static void close_current(struct waves *waves, bool evaluation)
{
    if (waves->current[evaluation])
        waves->previous[evaluation] = waves->current[evaluation];
    waves->current[evaluation] = NULL;
}

static struct wave *wave_new(struct waves *waves, const struct job_spec *spec)
{
    /* The new wave should find its forerunner in the history, however soon it comes. */
    struct wave *forerunner = LIST_LAST_OF(&waves->lists[WAVE_IDLE], struct wave, link);
    if (forerunner)
        save_lengths(waves, forerunner, SIZE_MAX);

    struct wave *wave = mem_zalloc(sizeof *wave);
    *wave = (struct wave){.serial = ++waves->last_serial,
                          .epoch = waves->epoch,
                          .ended_before = waves->first_turns_ended,
                          .named = spec->wave != NULL,
                          .evaluation = spec->evaluation};
    wave->name = spec->wave ? mem_strdup(spec->wave)
                            : mem_printf("%s%" PRIu64, spec->evaluation ? "evaluation-" : "", wave->serial);
    list_append(&waves->lists[WAVE_ACTIVE], &wave->link);
    if (spec->wave) {
        map_put(&waves->by_name, wave_key(spec->wave, spec->evaluation), wave);
        return wave;
    }
    close_current(waves, spec->evaluation);
    const struct wave *previous = waves->previous[spec->evaluation];
    if (previous && (previous->state == WAVE_ACTIVE || (previous->overlaps && waves->lists[WAVE_ACTIVE].count > 1))) {
        wave->overlaps = true;
        wave->streams = previous->streams;
    }
    if (previous && (wave->overlaps || previous->usual_group)) /* A boundary may have cut all of its groups short. */
        wave->usual_group = MAX(previous->largest_group, previous->usual_group);
    return waves->current[spec->evaluation] = wave;
}

static bool has_room(const struct waves *waves, const struct wave *wave)
{
    return wave && wave->stats.arrived < waves->max_jobs;
}

/* Sessions may name single turns. That is so if a wave has waited for them in vain, and none has ever come back. */
static bool shows_single_sessions(const struct waves *waves, const struct wave *wave)
{
    return wave->has_sessions && wave->stats.arrived <= wave->first_turns && waves->episodes.counts.returns <= 0;
}

/* Whether a wave that has had no job for the gap is a step whose episodes are in tools, or are still starting. */
static bool is_between_turns(const struct waves *waves, const struct wave *wave, uint64_t now_ns)
{
    double open = 0;
    if (now_ns >= wave->ends_ns)
        return false;
    LIST_FOR_EACH (group, &wave->groups, struct group, link)
        LIST_FOR_EACH (episode, &group->episodes, struct episode, group_link)
            open += episode_open_chance(&waves->episodes, episode, now_ns);
    bool starting = (double)(now_ns - wave->first_turn_ns) <= RECENT_SHARE * (double)(now_ns - wave->stats.began_ns);
    return open >= (starting ? 0.5 : OPEN_SHARE * wave->first_turns);
}

static uint64_t group_key(const struct job_spec *spec, const struct prompt_mark *mark)
{
    return spec->group ? name_key(spec->group) : mark->hash;
}

/* Whether the wave is running, and has a group for the job that is smaller than its others. */
static bool awaits_sibling(const struct wave *wave, const struct job_spec *spec, const struct job *job)
{
    const struct group *group = wave ? map_get(&wave->groups_by_key, group_key(spec, &job->mark)) : NULL;
    return group && wave->state == WAVE_ACTIVE && group->first_turns < MAX(wave->largest_group, wave->usual_group);
}

/* A group's samples may come so far apart that several waves have begun meanwhile. */
static struct wave *find_awaiting(const struct waves *waves, const struct job_spec *spec, const struct job *job)
{
    const struct link *link = waves->lists[WAVE_ACTIVE].last;
    for (int seen = 0; link && seen < ACTIVE_WAVES_SEARCHED; seen++, link = link->prev) {
        struct wave *wave = CONTAINER_OF(link, struct wave, link);
        if (wave != waves->current[spec->evaluation] && !wave->named && wave->evaluation == spec->evaluation &&
            awaits_sibling(wave, spec, job))
            return wave;
    }
    return NULL;
}

/* `continued` is the wave of the job's earlier turns, or NULL. */
static struct wave *choose_wave(struct waves *waves, const struct job_spec *spec, const struct job *job,
                                struct wave *continued, uint64_t now_ns)
{
    if (spec->wave) {
        struct wave *wave = map_get(&waves->by_name, wave_key(spec->wave, spec->evaluation));
        return has_room(waves, wave) ? wave : wave_new(waves, spec);
    }
    struct wave **current = &waves->current[spec->evaluation];
    if (continued && continued->stats.arrived / LATER_TURN_ROOM < waves->max_jobs) {
        if (!*current && !continued->named && continued->epoch == waves->epoch)
            *current = continued;
        return continued;
    }
    struct wave *idle = *current && (*current)->state == WAVE_IDLE ? *current : NULL;
    /* Steps that follow each other closely would renew the wait for ever, so only the first wait counts. */
    if (idle && idle->first_wait_ends_ns && now_ns >= idle->first_wait_ends_ns && shows_single_sessions(waves, idle)) {
        waves->episodes.sessions_are_single = true;
        idle->ends_ns = MIN(idle->ends_ns, idle->idle_since_ns + waves->gap_ns);
    }
    if (idle && now_ns >= MIN(idle->ends_ns, idle->idle_since_ns + waves->gap_ns) &&
        !is_between_turns(waves, idle, now_ns))
        close_current(waves, spec->evaluation);
    struct wave *awaiting = find_awaiting(waves, spec, job);
    if (awaiting)
        return awaiting;
    return has_room(waves, *current) || awaits_sibling(*current, spec, job) ? *current : wave_new(waves, spec);
}

void waves_read_history(const struct waves *waves, struct group *group)
{
    const struct lengths *known = history_find(waves->history, group->mark.hash);
    if (!known && group->recurring_key)
        known = history_find(waves->history, group->recurring_key);
    if (known && !group->running.count && lengths_weight(&group->evidence.siblings) == 0)
        group->evidence.history = *known;
}

static struct group *choose_group(struct waves *waves, struct wave *wave, const struct job *job,
                                  const struct job_spec *spec, const struct prompt_mark *mark)
{
    uint64_t key = group_key(spec, mark);
    struct group *group = map_get(&wave->groups_by_key, key);
    if (group)
        return group;
    group = mem_zalloc(sizeof *group + waves->policy_bytes);
    *group = (struct group){.wave = wave,
                            .serial = job->serial,
                            .index = (uint32_t)wave->groups.count,
                            .mark = *mark,
                            .shortest_tokens = UINT32_MAX};
    group->name = spec->group ? mem_strdup(spec->group) : mem_printf("%016" PRIx64, key);
    group->recurring_key = spec->group_recurs ? key : 0;
    waves_read_history(waves, group);
    map_put(&wave->groups_by_key, key, group);
    list_append(&wave->groups, &group->link);
    uint64_t ended = waves->first_turns_ended - wave->ended_before;
    wave->late_groups += ended && (double)ended >= LATE_PACE * wave->first_turns;
    if (wave->late_groups < LATE_GROUP_SHARE * (double)(wave->groups.count - 1))
        wave->streams &= wave->groups.count <= LEAST_LATE_GROUPS;
    else
        wave->streams |= wave->overlaps && wave->late_groups >= LEAST_LATE_GROUPS;
    return group;
}

void waves_join(struct waves *waves, struct job *job, const struct job_spec *spec, uint64_t now_ns)
{
    bool is_turn = spec->width == 1 && !job_is_scoring(job);
    struct group *continued = conversations_find(&waves->conversations, spec->prompt, &job->mark);
    struct episode *episode = is_turn ? episodes_find(&waves->episodes, spec, continued, waves->epoch) : NULL;
    continued = episode ? episode->group : continued;
    if (continued && continued->wave->evaluation != spec->evaluation) {
        continued = NULL;
        episode = NULL;
    }
    struct wave *wave = choose_wave(waves, spec, job, continued ? continued->wave : NULL, now_ns);
    job->later_turn = continued != NULL;
    if (continued && continued->wave == wave && !spec->group)
        job->group = continued;
    else
        job->group = choose_group(waves, wave, job, spec, continued ? &continued->mark : &job->mark);
    job->sibling_index = job->group->arrived++;
    if (!job->sibling_index)
        job->group->prompt_tokens = spec->prompt_tokens;
    if (!continued) {
        job->group->first_turns++;
        wave->largest_group = MAX(wave->largest_group, job->group->first_turns);
        wave->first_turns++;
        wave->first_turn_ns = now_ns;
    }
    if (is_turn)
        episodes_begin_turn(&waves->episodes, episode, job, spec, now_ns);
    wave->live++;
    if (wave->state != WAVE_ACTIVE)
        set_state(waves, wave, WAVE_ACTIVE);
    wave_stats_arrive(&wave->stats, now_ns);
}

static void set_end(const struct waves *waves, struct wave *wave)
{
    uint64_t patience_ns = wave->open_episodes ? episodes_patience_ns(&waves->episodes, wave->has_sessions) : 0;
    wave->ends_ns = wave->idle_since_ns + MAX(waves->gap_ns, patience_ns);
    if (patience_ns && wave->has_sessions && !wave->first_wait_ends_ns)
        wave->first_wait_ends_ns = wave->ends_ns;
}

void waves_leave(struct waves *waves, struct job *job, const struct job_result *result, uint64_t now_ns)
{
    struct wave *wave = job->group->wave;
    waves->first_turns_ended += !job->later_turn;
    if (job->episode) {
        job->episode->epoch = waves->epoch;
        episodes_end_turn(&waves->episodes, job, result, now_ns);
        episodes_revise(&waves->episodes, now_ns);
    }
    if (--wave->live == 0) {
        wave->idle_since_ns = now_ns;
        set_end(waves, wave);
        wave->first_unsaved = LIST_FIRST_OF(&wave->groups, struct group, link);
        set_state(waves, wave, WAVE_IDLE);
    }
}

void waves_finish_session(struct waves *waves, const char *session)
{
    const struct episode *episode = episodes_finish_session(&waves->episodes, session);
    struct wave *wave = episode ? episode->group->wave : NULL;
    if (wave && wave->state == WAVE_IDLE && !wave->open_episodes)
        wave->ends_ns = MIN(wave->ends_ns, wave->idle_since_ns + waves->gap_ns);
}

void waves_boundary(struct waves *waves)
{
    close_current(waves, false);
    close_current(waves, true);
    waves->epoch++;
}

static struct wave *next_to_end(const struct waves *waves)
{
    struct wave *next = NULL;
    size_t seen = 0;
    LIST_FOR_EACH (wave, &waves->lists[WAVE_IDLE], struct wave, link) {
        next = next && next->ends_ns <= wave->ends_ns ? next : wave;
        if (++seen == IDLE_WAVES_COMPARED)
            break;
    }
    return next;
}

static uint64_t turns_key(const struct group *group)
{
    return (group->recurring_key ? group->recurring_key : group->mark.hash) ^ TURNS_SALT;
}

const struct lengths *waves_earlier_turns(const struct waves *waves, const struct group *group)
{
    return history_find(waves->history, turns_key(group));
}

static void save_turns(struct waves *waves, const struct wave *wave)
{
    if (wave->evaluation || wave->stats.arrived <= wave->first_turns)
        return;
    LIST_FOR_EACH (group, &wave->groups, struct group, link) {
        struct lengths turns = {0};
        LIST_FOR_EACH (episode, &group->episodes, struct episode, group_link)
            lengths_add(&turns, episode->turns, false);
        history_add(waves->history, turns_key(group), &turns, false);
    }
}

struct wave *waves_end_one(struct waves *waves, uint64_t now_ns)
{
    struct wave *wave = next_to_end(waves);
    if (!wave || now_ns < wave->ends_ns || !save_lengths(waves, wave, SAVED_AT_ONCE))
        return NULL;
    if (waves->current[wave->evaluation] == wave)
        close_current(waves, wave->evaluation);
    waves->episodes.sessions_are_single |= shows_single_sessions(waves, wave);
    if (!wave->revision++)
        save_turns(waves, wave);
    set_state(waves, wave, WAVE_ENDED);
    if (waves->lists[WAVE_ENDED].count > ENDED_WAVES_KEPT)
        wave_free(waves, LIST_FIRST_OF(&waves->lists[WAVE_ENDED], struct wave, link));
    return wave;
}

uint64_t waves_wake_ns(const struct waves *waves)
{
    const struct wave *wave = next_to_end(waves);
    return wave ? wave->ends_ns : 0;
}
