/* The table of policies, and the simple ones. Their orders of the queue follow NVIDIA's NeMo-RL, pull request 4007. */
#include "scheduler/auto/auto.h"
#include "scheduler/state.h"

enum tier { TIER_PROBE, TIER_ESTIMATED, TIER_UNSEEN };

static struct priority by_estimate(const struct job *job, double tokens)
{
    return (struct priority){TIER_ESTIMATED, MIN(tokens, job->spec.max_tokens), 0, "longest estimate"};
}

/* Each group sends a probe first. Until it ends, its siblings count as the longest possible, and groups take turns. */
static struct priority probing(const struct job *job, double tokens_once_probed)
{
    if (job->group->probed)
        return by_estimate(job, tokens_once_probed);
    if (job->group->probe == job)
        return (struct priority){TIER_PROBE, 0, 0, "probe"};
    return (struct priority){TIER_ESTIMATED, job->spec.max_tokens, job->sibling_index, "awaiting probe"};
}

struct priority priority_by_arrival(const struct job *job)
{
    (void)job;
    return (struct priority){TIER_UNSEEN, 0, 0, "arrival"};
}

static struct priority priority_lfs(const struct job *job)
{
    return probing(job, job->group->longest_tokens);
}

static struct priority priority_predicted(const struct job *job)
{
    return by_estimate(job, MAX(job->group->evidence.hint_tokens, job->group->longest_tokens));
}

static struct priority priority_history(const struct job *job)
{
    const struct lengths *history = &job->group->evidence.history;
    return lengths_weight(history) > 0 ? by_estimate(job, lengths_mean(history)) : priority_by_arrival(job);
}

static struct priority priority_oracle_probe(const struct job *job)
{
    return probing(job, job->group->longest_exact_tokens);
}

static struct priority priority_exact(const struct job *job)
{
    return by_estimate(job, (double)job->spec.exact_tokens - job->held_tokens);
}

/* Both ways to be better end with the time of the last admission, so replicas that are equally good take turns. */
static struct replica *best_of(const struct offer *offer,
                               bool (*better)(const struct replica *, const struct replica *))
{
    struct replica *best = offer->replicas[0];
    for (size_t i = 1; i < offer->count; i++)
        if (better(offer->replicas[i], best))
            best = offer->replicas[i];
    return best;
}

static bool emptier(const struct replica *a, const struct replica *b)
{
    return a->in_flight != b->in_flight ? a->in_flight < b->in_flight : a->last_admission < b->last_admission;
}

static struct replica *place_fewest_requests(struct sched *s, struct offer *offer)
{
    (void)s;
    return best_of(offer, emptier);
}

static bool lighter(const struct replica *a, const struct replica *b)
{
    if (a->siblings != b->siblings)
        return a->siblings < b->siblings;
    return a->load_tokens != b->load_tokens ? a->load_tokens < b->load_tokens : a->last_admission < b->last_admission;
}

/* Siblings are alike in length, so a long group on one replica would set the length of the wave. */
static struct replica *place_fewest_tokens(struct sched *s, struct offer *offer)
{
    (void)s;
    count_siblings(offer);
    return best_of(offer, lighter);
}

#define FEWEST_TOKENS .place = place_fewest_tokens, .place_rule = "fewest siblings, then fewest expected tokens"

static const struct policy *const policies[] = {
    &policy_auto,
    &(const struct policy){"least_in_flight", .uncapped = true, .priority = priority_by_arrival,
                           .place = place_fewest_requests, .place_rule = "fewest in flight"},
    &(const struct policy){"fcfs", .priority = priority_by_arrival, FEWEST_TOKENS},
    &(const struct policy){"lfs", .priority = priority_lfs, FEWEST_TOKENS},
    &(const struct policy){"predicted_lfs", HINT_PREDICTED_TOKENS, .priority = priority_predicted, FEWEST_TOKENS},
    &(const struct policy){"history_lfs", .priority = priority_history, FEWEST_TOKENS},
    &(const struct policy){"oracle_probe_lfs", HINT_EXACT_TOKENS, .priority = priority_oracle_probe, FEWEST_TOKENS},
    &(const struct policy){"exact_length_lpt", HINT_EXACT_TOKENS, .priority = priority_exact, FEWEST_TOKENS},
};

const char *policy_name(int index)
{
    return (size_t)index < COUNT_OF(policies) ? policies[index]->name : NULL;
}

const struct policy *policy_at(int index)
{
    return policies[index];
}
