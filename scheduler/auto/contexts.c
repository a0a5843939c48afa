#include "scheduler/auto/contexts.h"

#include <math.h>

#define WORTHWHILE_GAIN 1.03 /* Contexts are kept only if a full replica then serves so many times the turns. */
#define BISECTIONS 16

static struct auto_episode *oldest(const struct context_list *list)
{
    return LIST_FIRST_OF(&list->episodes, struct auto_episode, link);
}

static struct context_list *list_of(const struct auto_episode *own)
{
    return own->kept ? &auto_replica(own->cached_on)->kept : &auto_replica(own->cached_on)->stale;
}

static void set_tokens(struct auto_episode *own, uint32_t tokens)
{
    double change = (double)tokens - own->cached_tokens;
    list_of(own)->tokens += change;
    list_of(own)->parked_tokens += own->parked ? change : 0;
    own->cached_tokens = tokens;
}

static void enter(struct auto_episode *own, struct replica *replica, uint32_t tokens, bool kept)
{
    own->cached_on = replica;
    own->kept = kept;
    list_append(&list_of(own)->episodes, &own->link);
    set_tokens(own, tokens);
}

void contexts_remove(struct episode *episode)
{
    struct auto_episode *own = auto_episode(episode);
    if (!own->cached_on)
        return;
    set_tokens(own, 0);
    list_remove(&list_of(own)->episodes, &own->link);
    own->cached_on = NULL;
    own->kept = false;
}

void contexts_add(struct job *job, uint64_t output_tokens)
{
    struct auto_episode *own = auto_episode(job->episode);
    contexts_set_parked(job->episode, false);
    if (!job->replica)
        return;
    contexts_remove(job->episode);
    uint32_t tokens = (uint32_t)MIN(job->spec.prompt_tokens + output_tokens, UINT32_MAX);
    own->shared_tokens = MIN(own->shared_tokens, tokens);
    if (!job->replica->spec.forgets_prefixes)
        enter(own, job->replica, tokens - own->shared_tokens, true);
}

void contexts_flush(struct sched *s)
{
    for (size_t i = 0; i < s->replica_count; i++) {
        const struct auto_replica *replica = auto_replica(s->replicas[i]);
        for (const struct auto_episode *own; (own = oldest(&replica->stale)) || (own = oldest(&replica->kept));)
            contexts_remove(auto_episode_owner(own));
    }
}

void contexts_set_parked(struct episode *episode, bool parked)
{
    struct auto_episode *own = auto_episode(episode);
    if (own->cached_on)
        list_of(own)->parked_tokens += (double)(parked - own->parked) * own->cached_tokens;
    own->parked = parked;
}

uint64_t contexts_expiry_ns(const struct sched *s, const struct replica *replica)
{
    const struct auto_episode *own = oldest(&auto_replica(replica)->kept);
    return own ? auto_episode_owner(own)->idle_since_ns + auto_of(s)->keep_ns : 0;
}

double contexts_load(const struct replica *replica, uint64_t now_ns)
{
    return replica_stored(replica, now_ns) + auto_replica(replica)->kept.tokens;
}

void contexts_settle(const struct sched *s, struct replica *replica, uint64_t now_ns)
{
    const struct auto_replica *cache = auto_replica(replica);
    for (struct auto_episode *own; (own = oldest(&cache->kept)) && contexts_expiry_ns(s, replica) <= now_ns;) {
        uint32_t tokens = own->cached_tokens;
        contexts_remove(auto_episode_owner(own));
        enter(own, replica, tokens, false);
    }
    double excess = contexts_load(replica, now_ns) + cache->stale.tokens - replica_capacity(replica);
    for (struct auto_episode *own; excess >= 1 && ((own = oldest(&cache->stale)) || (own = oldest(&cache->kept)));) {
        double left = own->cached_tokens - excess;
        if (left >= 1)
            set_tokens(own, (uint32_t)left);
        else
            contexts_remove(auto_episode_owner(own));
        excess = -left;
    }
}

/* What a keep time means for the mean turn: how long its context then waits in memory, and how often it is lost. */
struct keeping {
    double idle_seconds, missed_share;
};

/*
 * The turns a second of a replica whose memory is full. Those contexts that are not running are waiting, and by
 * Little's law their number is the rate times the wait. The search finds the batch at which the two fill the memory.
 */
static double turn_rate(const struct turn_forecast *turns, const struct step_cost *cost, double contexts, double slots,
                        struct keeping keeping)
{
    double prefill = cost->prefill_token * (turns->added_tokens + keeping.missed_share * turns->context_tokens);
    double low = 0, high = fmin(contexts, slots), rate = 0;
    for (int i = 0; i < BISECTIONS; i++) {
        double batch = (low + high) / 2;
        rate =
            batch / (turns->output_tokens * step_seconds(cost, batch, batch * turns->context_tokens) + batch * prefill);
        *(batch + rate * keeping.idle_seconds < contexts ? &low : &high) = batch;
    }
    return rate;
}

uint64_t contexts_best_keep_ns(const struct turn_forecast *turns, const struct step_cost *cost, double kv_tokens,
                               double slots)
{
    if (!isfinite(kv_tokens) || turns->context_tokens < 1)
        return 0;
    double contexts = fmax(kv_tokens / turns->context_tokens, 1);
    struct keeping keeping = {0, turns->return_share};
    double best_rate = 0, unkept_rate = turn_rate(turns, cost, contexts, slots, keeping);
    uint64_t best_ns = 0, from_ns = 0;
    for (size_t bin = 0; bin < IDLE_BINS && keeping.missed_share > 0; from_ns = idle_bin_end_ns(bin++)) {
        const double *away = &turns->still_away[bin];
        keeping.idle_seconds += ns_to_seconds(idle_bin_end_ns(bin) - from_ns) * (away[0] + away[1]) / 2;
        keeping.missed_share = away[1] - turns->still_away[IDLE_BINS];
        double rate = away[1] < away[0] ? turn_rate(turns, cost, contexts, slots, keeping) : 0;
        if (rate > best_rate) {
            best_rate = rate;
            best_ns = idle_bin_end_ns(bin);
        }
    }
    return best_rate >= WORTHWHILE_GAIN * unkept_rate ? best_ns : 0;
}
