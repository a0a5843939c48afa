#include "scheduler/policy.h"
#include "scheduler/wave.h"

static struct replica *fewest_requests(const struct job *job, struct replica *const *ready, size_t count)
{
    (void)job;
    struct replica *best = ready[0];
    for (size_t i = 1; i < count; i++) {
        const struct replica *other = ready[i];
        if (other->in_flight != best->in_flight ? other->in_flight < best->in_flight
                                                : other->last_admission < best->last_admission)
            best = ready[i];
    }
    return best;
}

static bool lighter(const struct replica *a, const struct replica *b)
{
    if (a->siblings != b->siblings)
        return a->siblings < b->siblings;
    return a->load_tokens != b->load_tokens ? a->load_tokens < b->load_tokens : a->last_admission < b->last_admission;
}

void count_siblings(const struct job *job, struct replica *const *replicas, size_t count)
{
    for (size_t i = 0; i < count; i++)
        replicas[i]->siblings = 0;
    const struct link *link = job->group->running.last;
    for (int seen = 0; link && seen < SIBLINGS_COUNTED; seen++, link = link->prev)
        CONTAINER_OF(link, struct job, sibling_link)->replica->siblings++;
}

/* Siblings are alike in length, so a long group on one replica would set the length of the wave. */
static struct replica *fewest_tokens(const struct job *job, struct replica *const *ready, size_t count)
{
    count_siblings(job, ready, count);
    struct replica *best = ready[0];
    for (size_t i = 1; i < count; i++)
        if (lighter(ready[i], best))
            best = ready[i];
    return best;
}

const struct placer place_fewest_requests = {"fewest in flight", fewest_requests};
const struct placer place_fewest_tokens = {"fewest siblings, then fewest expected tokens", fewest_tokens};
