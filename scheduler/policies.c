/* The orders of admission. The six named ones are those of NVIDIA's NeMo-RL, pull request 4007. */
#include "scheduler/auto/plan.h"
#include "scheduler/policy.h"
#include "scheduler/wave.h"

enum tier { TIER_PROBE, TIER_ESTIMATED, TIER_UNSEEN };

static struct priority by_estimate(const struct job *job, double tokens)
{
    return (struct priority){TIER_ESTIMATED, MIN(tokens, job->spec.max_tokens), 0, "longest estimate"};
}

/* One probe of each group first. Until it ends, the rest count as the longest possible, and groups take turns. */
static struct priority probing(const struct job *job, double tokens_once_probed)
{
    if (job->group->probed)
        return by_estimate(job, tokens_once_probed);
    if (job->group->probe == job)
        return (struct priority){TIER_PROBE, 0, 0, "probe"};
    return (struct priority){TIER_ESTIMATED, job->spec.max_tokens, job->sibling_index, "awaiting probe"};
}

static struct priority rank_arrival(const struct job *job)
{
    (void)job;
    return (struct priority){TIER_UNSEEN, 0, 0, "arrival"};
}

static struct priority rank_lfs(const struct job *job)
{
    return probing(job, job->group->longest_tokens);
}

static struct priority rank_predicted(const struct job *job)
{
    return by_estimate(job, MAX(job->group->evidence.hint_tokens, job->group->longest_tokens));
}

static bool in_history(const struct job *job)
{
    return lengths_weight(&job->group->evidence.history) > 0;
}

static struct priority rank_history(const struct job *job)
{
    return in_history(job) ? by_estimate(job, lengths_mean(&job->group->evidence.history)) : rank_arrival(job);
}

static struct priority rank_oracle_probe(const struct job *job)
{
    return probing(job, job->group->longest_exact_tokens);
}

static struct priority rank_exact(const struct job *job)
{
    return by_estimate(job, (double)job->spec.exact_tokens - job->held_tokens);
}

static const struct placer place_by_plan = {"most gain for the end of the wave", NULL};

static const struct policy policies[] = {
    {"auto", HINT_NONE, false, plan_rank, &place_by_plan},
    {"least_in_flight", HINT_NONE, true, rank_arrival, &place_fewest_requests},
    {"fcfs", HINT_NONE, false, rank_arrival, &place_fewest_tokens},
    {"lfs", HINT_NONE, false, rank_lfs, &place_fewest_tokens},
    {"predicted_lfs", HINT_PREDICTED_TOKENS, false, rank_predicted, &place_fewest_tokens},
    {"history_lfs", HINT_NONE, false, rank_history, &place_fewest_tokens},
    {"oracle_probe_lfs", HINT_EXACT_TOKENS, false, rank_oracle_probe, &place_fewest_tokens},
    {"exact_length_lpt", HINT_EXACT_TOKENS, false, rank_exact, &place_fewest_tokens},
};

const char *policy_name(int index)
{
    return (size_t)index < COUNT_OF(policies) ? policies[index].name : NULL;
}

const struct policy *policy_at(int index)
{
    return &policies[index];
}
