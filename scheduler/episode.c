#include "scheduler/episode.h"

#include "base/hash.h"
#include "scheduler/wave.h"

#include <stdlib.h>
#include <string.h>

#define MOST_IDLE 32768 /* Beyond so many idle episodes, the oldest are forgotten. */
#define PEERS_COMPARED 64
#define REVISIONS_PER_TURNOVER 8
#define WRITE_OFF_PATIENCES 4

/* Until enough is known of the tools, an episode is waited for this long if a session names it. */
#define UNTAUGHT_PATIENCE_NS (60 * SECOND)
#define TEACHING_TURNS 16

static uint64_t session_key(const char *session)
{
    return session ? hash_str(str_from(session), 2) | 1 : 0;
}

static uint64_t prefix_key(const struct group *group, uint64_t blocks_hash)
{
    return blocks_hash ^ hash_str((struct str){(const char *)&group->serial, sizeof group->serial}, 0);
}

void episodes_free(struct episodes *episodes)
{
    map_free(&episodes->by_session);
    map_free(&episodes->by_prefix);
}

static void leave_idle(struct episodes *episodes, struct episode *episode)
{
    struct list *peers = map_get(&episodes->by_prefix, episode->prefix_key);
    list_remove(peers, &episode->peer_link);
    if (!peers->count) {
        map_remove(&episodes->by_prefix, episode->prefix_key);
        free(peers);
    }
    list_remove(&episodes->idle, &episode->idle_link);
}

static void finish(struct episodes *episodes, struct episode *episode)
{
    if (episode->finished)
        return;
    if (episode->session_key)
        map_remove(&episodes->by_session, episode->session_key);
    episode->finished = true;
    episode->group->wave->open_episodes--;
}

static bool teaches(const struct episode *episode)
{
    return !episode->written_off && !episode->group->wave->evaluation;
}

static void write_off(struct episodes *episodes, struct episode *episode)
{
    if (episode->turns && teaches(episode))
        turns_note_last(&episodes->counts, episode->turns - 1);
    episode->written_off = true;
}

void episodes_forget(struct episodes *episodes, struct episode *episode)
{
    if (episodes->forgotten)
        episodes->forgotten(episode);
    write_off(episodes, episode);
    finish(episodes, episode);
    if (!episode->job)
        leave_idle(episodes, episode);
    list_remove(&episode->group->episodes, &episode->group_link);
    free(episode);
}

/* The peers of the longest earlier prompt of the group that `prompt` begins with. */
static const struct list *find_peers(const struct episodes *episodes, const struct group *group, struct str prompt)
{
    uint64_t chain = 0, salt = prefix_key(group, 0);
    const struct list *found = map_get(&episodes->by_prefix, salt);
    while (conversations_next_block(&prompt, &chain)) {
        const struct list *longer = map_get(&episodes->by_prefix, chain ^ salt);
        found = longer ? longer : found;
    }
    return found;
}

static bool has_answer_of(const struct episode *episode, struct str prompt)
{
    struct str added = str_slice(prompt, episode->prompt_bytes, prompt.len);
    return episode->answer_bytes && memmem(added.ptr, added.len, episode->answer, episode->answer_bytes);
}

/* Where no answer tells, the episode that has been idle for the shortest time is the likeliest to be going on. */
static struct episode *choose_peer(const struct list *peers, struct str prompt)
{
    struct episode *fallback = NULL;
    const struct link *link = peers ? peers->last : NULL;
    for (int seen = 0; link && seen < PEERS_COMPARED; seen++, link = link->prev) {
        struct episode *peer = CONTAINER_OF(link, struct episode, peer_link);
        if (peer->finished || peer->prompt_bytes >= prompt.len)
            continue;
        if (has_answer_of(peer, prompt))
            return peer;
        fallback = fallback ? fallback : peer;
    }
    return fallback;
}

static bool goes_on_from(const struct episode *episode, struct str prompt)
{
    uint64_t chain = 0;
    if (prompt.len <= episode->prompt_bytes)
        return false;
    for (prompt.len = episode->prompt_bytes; conversations_next_block(&prompt, &chain);)
        continue;
    return prefix_key(episode->group, chain) == episode->prefix_key;
}

struct episode *episodes_find(struct episodes *episodes, const struct job_spec *spec, const struct group *continued,
                              uint64_t epoch)
{
    if (!spec->session)
        return continued ? choose_peer(find_peers(episodes, continued, spec->prompt), spec->prompt) : NULL;
    struct episode *episode = map_get(&episodes->by_session, session_key(spec->session));
    if (!episode || episode->job)
        return NULL;
    /* An agent may rewrite its context, and a trainer may use a session's name again in its next step. */
    bool rewritten = episode->epoch == epoch && episode->group->wave->state != WAVE_ENDED &&
                     (episode->turns > 1 || spec->prompt.len > episode->prompt_bytes || spec->prompt_is_partial);
    if (rewritten || goes_on_from(episode, spec->prompt))
        return episode;
    finish(episodes, episode);
    return NULL;
}

/* A turn that names another wave or group takes its episode along. */
static void move_to(struct episode *episode, struct group *group)
{
    if (episode->group) {
        list_remove(&episode->group->episodes, &episode->group_link);
        episode->group->wave->open_episodes--;
    }
    episode->group = group;
    list_append(&group->episodes, &episode->group_link);
    group->wave->open_episodes++;
    group->wave->has_sessions |= episode->session_key != 0;
}

static struct episode *episode_new(struct episodes *episodes, const struct job *job, const char *session)
{
    struct episode *episode = mem_zalloc(sizeof *episode);
    episode->serial = job->serial;
    if (session && !map_get(&episodes->by_session, session_key(session))) {
        episode->session_key = session_key(session);
        map_put(&episodes->by_session, episode->session_key, episode);
    }
    return episode;
}

void episodes_begin_turn(struct episodes *episodes, struct episode *episode, struct job *job,
                         const struct job_spec *spec, uint64_t now_ns)
{
    if (episode) {
        job->tool_ns = now_ns - episode->idle_since_ns;
        if (spec->prompt_is_partial)
            job->spec.prompt_tokens = (uint32_t)MIN((uint64_t)spec->prompt_tokens + episode->context_tokens, INT32_MAX);
        if (spec->prompt_is_partial || !spec->session || goes_on_from(episode, spec->prompt)) {
            job->home = episode->home;
            job->home_tokens = MIN(episode->context_tokens, job->spec.prompt_tokens);
        }
        episode->written_off = false;
        if (teaches(episode))
            turns_note_return(&episodes->counts, episode->turns - 1, job->tool_ns,
                              job->spec.prompt_tokens - job->home_tokens);
        leave_idle(episodes, episode);
    } else {
        episode = episode_new(episodes, job, spec->session);
    }
    if (episode->group != job->group)
        move_to(episode, job->group);
    episode->job = job;
    episode->precedence = spec->precedence;
    episode->prompt_bytes = spec->prompt.len;
    job->episode = episode;
    job->episode_serial = episode->serial;
    job->turn = episode->turns;
    episodes->changes++;
}

void episodes_end_turn(struct episodes *episodes, struct job *job, const struct job_result *result, uint64_t now_ns)
{
    struct episode *episode = job->episode;
    job->episode = NULL;
    episode->job = NULL;
    episode->idle_since_ns = now_ns;
    episode->prefix_key = prefix_key(episode->group, job->mark.blocks_hash);
    episode->home = job->replica;
    episode->context_tokens = (uint32_t)MIN(job->spec.prompt_tokens + result->output_tokens, UINT32_MAX);
    episode->answer_bytes = (uint8_t)MIN(result->answer.len, ANSWER_BYTES);
    if (episode->answer_bytes)
        memcpy(episode->answer, result->answer.ptr + result->answer.len - episode->answer_bytes, episode->answer_bytes);
    episode->turns++;
    if (teaches(episode))
        turns_note_end(&episodes->counts, episode->context_tokens, (double)result->output_tokens);

    struct list *peers = map_get(&episodes->by_prefix, episode->prefix_key);
    if (!peers) {
        peers = mem_zalloc(sizeof *peers);
        map_put(&episodes->by_prefix, episode->prefix_key, peers);
    }
    list_append(peers, &episode->peer_link);
    list_append(&episodes->idle, &episode->idle_link);
    episodes->changes++;
    if (episodes->idle.count > MOST_IDLE)
        episodes_forget(episodes, LIST_FIRST_OF(&episodes->idle, struct episode, idle_link));
}

struct episode *episodes_finish_session(struct episodes *episodes, const char *session)
{
    struct episode *episode = map_get(&episodes->by_session, session_key(session));
    if (episode)
        finish(episodes, episode);
    return episode;
}

static bool is_untaught(const struct episodes *episodes, bool named)
{
    return named && episodes->counts.returns < TEACHING_TURNS && !episodes->sessions_are_single;
}

uint64_t episodes_patience_ns(const struct episodes *episodes, bool named)
{
    return MAX(episodes->forecast.patience_ns, is_untaught(episodes, named) * UNTAUGHT_PATIENCE_NS);
}

double episode_open_chance(const struct episodes *episodes, const struct episode *episode, uint64_t now_ns)
{
    uint64_t idle_ns = now_ns - episode->idle_since_ns;
    if (episode->job)
        return 1;
    if (episode->finished || idle_ns >= episodes_patience_ns(episodes, episode->session_key))
        return 0;
    return is_untaught(episodes, episode->session_key) ? 1 : turns_return_chance(&episodes->forecast, idle_ns);
}

void episodes_revise(struct episodes *episodes, uint64_t now_ns)
{
    struct turn_forecast *forecast = &episodes->forecast;
    if (episodes->counts.returns <= 0 || (size_t)episodes->changes * REVISIONS_PER_TURNOVER <= episodes->idle.count)
        return;
    LIST_FOR_EACH (episode, &episodes->idle, struct episode, idle_link)
        if (episode->finished || (episodes->counts.returns >= TEACHING_TURNS && forecast->patience_ns &&
                                  now_ns - episode->idle_since_ns > WRITE_OFF_PATIENCES * forecast->patience_ns))
            write_off(episodes, episode);
    struct turn_counts counts = episodes->counts;
    LIST_FOR_EACH (episode, &episodes->idle, struct episode, idle_link)
        counts.stayed_away[idle_bin(now_ns - episode->idle_since_ns)] += teaches(episode);
    turns_forecast_tools(forecast, &counts);
    LIST_FOR_EACH (episode, &episodes->idle, struct episode, idle_link) {
        double chance = turns_return_chance(forecast, now_ns - episode->idle_since_ns);
        counts.went_on[MIN(episode->turns, TURN_BINS) - 1] += teaches(episode) * chance;
        counts.stopped[MIN(episode->turns, TURN_BINS) - 1] += teaches(episode) * (1 - chance);
    }
    turns_forecast_endings(forecast, &counts);
    episodes->changes = 0;
    episodes->revision++;
}
