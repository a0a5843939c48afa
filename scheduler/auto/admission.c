#include "scheduler/auto/admission.h"

#include "base/buf.h"
#include "scheduler/auto/contexts.h"
#include "scheduler/auto/episode_rank.h"
#include "scheduler/auto/place.h"
#include "scheduler/withholding.h"

#include <math.h>

#define ADMIT_FILL 0.9 /* A replica takes another episode up to this share of its memory. */
#define SWAP_MARGIN 3  /* An episode makes way for a withheld one that has so many times as long to go. */
#define LEAST_REVISION_TURNS 16

/*
 * A replica whose batch fills less of its memory than this takes a turn, whatever it keeps. The kept episodes may all
 * have ended, or be waiting for the withheld turns, as under a trainer that takes all of its episodes' turns in step.
 */
#define STARVED_FILL 0.3

/*
 * A replica that mostly prefills, as one does whose episodes evict each other, may go a whole wave without a fit. The
 * typical proportions at its pace then stand in. The `step` is 0 if not even the pace is known.
 */
static struct step_cost rough_cost(const struct replica *replica)
{
    struct step_cost cost = replica->fit.cost;
    if (cost.step <= 0 && replica->steps_per_second > 0)
        step_cost_add(&cost, &typical_proportions, 1 / replica->steps_per_second);
    return cost;
}

static uint64_t best_keep_ns(const struct sched *s)
{
    double kv_tokens = 0, slots = 0, count = 0;
    struct step_cost sum = {0}, mean = {0};
    for (size_t i = 0; i < s->replica_count; i++) {
        const struct replica *replica = s->replicas[i];
        struct step_cost cost = rough_cost(replica);
        if (replica->lanes && !replica->spec.forgets_prefixes && cost.step > 0) {
            step_cost_add(&sum, &cost, 1);
            kv_tokens += replica_capacity(replica);
            slots += sched_cap(s, replica);
            count++;
        }
    }
    if (count <= 0)
        return 0;
    step_cost_add(&mean, &sum, 1 / count);
    return contexts_best_keep_ns(&s->waves.episodes.forecast, &mean, kv_tokens / count, slots / count);
}

void auto_revise_admission(struct sched *s, uint64_t now_ns)
{
    struct auto_state *state = auto_of(s);
    if (s->waves.episodes.counts.returns < LEAST_REVISION_TURNS || !s->options.max_withhold_ns ||
        ++state->unrevised_turns < MAX(LEAST_REVISION_TURNS, s->queued / 4))
        return;
    bool was_keeping = state->keep_ns;
    state->unrevised_turns = 0;
    state->episodes_revision++;
    state->keep_ns = best_keep_ns(s);
    auto_survey_fleet(s); /* Episodes are ranked by the fleet's mean cost of a step, which this renews. */
    for (size_t lane = 0; lane < LANE_COUNT; lane++)
        LIST_FOR_EACH (job, &s->lanes[lane].withheld.by_age, struct job, queue_link)
            queue_set_priority(&s->lanes[lane].withheld, job, episode_priority(s, job->episode, now_ns));
    if (state->keep_ns && !was_keeping)
        withholding_offer_queued(s, now_ns);
}

/* The memory that the turn would add to the replica's load. */
static double added_load(const struct sched *s, const struct job *job, const struct replica *replica)
{
    const struct auto_episode *own = auto_episode(job->episode);
    double there = own->cached_on == replica && own->kept ? own->cached_tokens + own->shared_tokens : 0;
    return job->spec.prompt_tokens + job->held_tokens + s->waves.episodes.forecast.output_tokens - there;
}

static double room_on(const struct sched *s, struct replica *replica, uint64_t now_ns)
{
    contexts_settle(s, replica, now_ns);
    return ADMIT_FILL * replica_capacity(replica) - contexts_load(replica, now_ns);
}

bool auto_has_room_beside_contexts(const struct sched *s, struct replica *replica, const struct job *job,
                                   uint64_t now_ns)
{
    return !auto_of(s)->keep_ns || !job->episode || added_load(s, job, replica) <= room_on(s, replica, now_ns);
}

/* Whether the replica's episodes that rank below this one, and would be parked before it, hold so many tokens. */
static bool lesser_ones_hold(const struct sched *s, const struct replica *replica, const struct episode *episode,
                             double tokens, uint64_t now_ns)
{
    for (size_t i = 0; i < replica->shortest.count && tokens > 0; i++) {
        const struct job *job = replica_job(replica, i);
        if (job->episode && episode_outranks(s, episode, job->episode, 1, now_ns))
            tokens -= job->spec.prompt_tokens - job->shared_tokens;
    }
    LIST_FOR_EACH (own, &auto_replica(replica)->kept.episodes, struct auto_episode, link) {
        if (tokens <= 0)
            break;
        const struct episode *other = auto_episode_owner(own);
        if (!own->parked && episode_outranks(s, episode, other, 1, now_ns))
            tokens -= own->cached_tokens * episode_open_chance(&s->waves.episodes, other, now_ns);
    }
    return tokens <= 0;
}

static bool should_park(const struct sched *s, const struct job *job, const struct replica *home, uint64_t now_ns)
{
    const struct job *waiting = queue_first(&s->lanes[job->spec.lane].withheld);
    double load = contexts_load(home, now_ns) - auto_replica(home)->kept.parked_tokens + added_load(s, job, home);
    double excess = load - replica_capacity(home);
    if (waiting && episode_outranks(s, waiting->episode, job->episode, SWAP_MARGIN, now_ns))
        excess = load + added_load(s, waiting, home) - ADMIT_FILL * replica_capacity(home);
    return home->in_flight && !lesser_ones_hold(s, home, job->episode, excess, now_ns);
}

/* Corrects the job's `home` by what has been evicted. Returns it if it keeps most of the job's context, or else NULL.
 */
static struct replica *warm_home(const struct sched *s, struct job *job, uint64_t now_ns)
{
    const struct auto_episode *own = auto_episode(job->episode);
    if (!job->turn)
        return NULL;
    if (own->cached_on)
        contexts_settle(s, own->cached_on, now_ns);
    if (!own->cached_on || job->home != own->cached_on) {
        job->home = NULL;
        return NULL;
    }
    job->home_tokens = MIN(job->home_tokens, own->cached_tokens + own->shared_tokens);
    bool is_warm = own->kept && job->home_tokens >= job->episode->context_tokens / 2;
    return is_warm && job->home->lanes >> job->spec.lane & 1 ? job->home : NULL;
}

/* A turn that only one engine can serve is never withheld, since all the others might have to wait behind it. */
bool auto_withholds(struct sched *s, uint64_t now_ns, struct job *job)
{
    if (!job->episode || job->spec.owner || !auto_of(s)->keep_ns)
        return false;
    const struct replica *home = warm_home(s, job, now_ns);
    if (home && !should_park(s, job, home, now_ns))
        return false;
    contexts_set_parked(job->episode, true);
    job->priority = episode_priority(s, job->episode, now_ns);
    return true;
}

static bool can_take(const struct sched *s, struct replica *replica, const struct job *job, uint64_t now_ns)
{
    return replica_is_open_to(replica, job->spec.lane) && replica->in_flight < sched_cap(s, replica) &&
           (!replica->in_flight || replica_stored(replica, now_ns) < STARVED_FILL * replica_capacity(replica) ||
            auto_has_room_beside_contexts(s, replica, job, now_ns));
}

/* Where slots are scarcer than memory, turns wait in the queue, which has more regard for their lengths. */
static bool has_room_for_the_queue(const struct sched *s, uint64_t now_ns)
{
    double room = 0;
    for (size_t i = 0; i < s->replica_count; i++) {
        struct replica *replica = s->replicas[i];
        if (replica->lanes && replica->in_flight < sched_cap(s, replica))
            return false;
        room += replica->lanes ? room_on(s, replica, now_ns) : 0;
    }
    return (s->queued - s->withheld + 1) * s->waves.episodes.forecast.context_tokens <= room;
}

/* Turns that are queued already have the first claim to any room. */
struct job *auto_next_release(struct sched *s, uint64_t now_ns)
{
    s->release_ns = 0;
    for (size_t lane = 0; lane < LANE_COUNT; lane++) {
        struct job *job = queue_first(&s->lanes[lane].withheld);
        const struct job *queued = queue_first(&s->lanes[lane].queue);
        if (job && (!auto_of(s)->keep_ns || has_room_for_the_queue(s, now_ns)))
            return job;
        if (!job || (queued && queued->spec.precedence <= job->spec.precedence))
            continue;
        for (size_t i = 0; i < s->replica_count; i++) {
            if (can_take(s, s->replicas[i], job, now_ns))
                return job;
            uint64_t expiry_ns = contexts_expiry_ns(s, s->replicas[i]);
            keep_earlier(&s->release_ns, expiry_ns > now_ns ? expiry_ns : 0);
        }
    }
    return NULL;
}

struct replica *auto_place_turn(struct sched *s, const struct offer *offer)
{
    struct job *job = offer->job;
    bool slots_are_short = offer->count < auto_of(s)->open_replicas; /* The queue then finds a turn for each slot. */
    if (!job->episode || !auto_of(s)->keep_ns || job->held_tokens || slots_are_short)
        return NULL;
    bool was_parked = auto_episode(job->episode)->parked;
    struct replica *home = warm_home(s, job, offer->now_ns), *best = NULL;
    double most_room = 0;
    for (size_t i = 0; i < offer->count; i++) {
        struct replica *replica = offer->replicas[i];
        double shared = auto_shared_tokens(job, replica);
        if (replica->in_flight && !auto_fits(replica, job, shared, offer->now_ns))
            continue;
        if ((replica != home || was_parked) && !can_take(s, replica, job, offer->now_ns))
            continue;
        if (replica == job->home && job->turn && job->home_tokens >= job->episode->context_tokens / 2)
            return replica;
        double room = room_on(s, replica, offer->now_ns) + fmax(shared, replica == job->home ? job->home_tokens : 0);
        if (!best || room > most_room) {
            best = replica;
            most_room = room;
        }
    }
    return best;
}

void auto_explain_withholding(const struct sched *s, uint64_t now_ns, struct buf *out)
{
    double running = 0, kept = 0, capacity = 0;
    for (size_t i = 0; i < s->replica_count; i++) {
        const struct replica *replica = s->replicas[i];
        if (!replica->lanes)
            continue;
        running += replica_stored(replica, now_ns);
        kept += auto_replica(replica)->kept.tokens;
        capacity += replica_capacity(replica);
    }
    buf_printf(out,
               "open episodes fill the KV caches: of %.0f tokens, %.0f are in running turns, and %.0f are kept for up "
               "to %.1f s while tools run",
               capacity, running, kept, ns_to_seconds(auto_of(s)->keep_ns));
}
