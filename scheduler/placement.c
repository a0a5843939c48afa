/* Chooses the replica with the fewest requests, or with the fewest siblings and expected tokens. */
#include "scheduler/placement.h"

#include "scheduler/wave.h"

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

struct replica *place_fewest_requests(struct sched *s, struct offer *offer)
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

void count_siblings(const struct offer *offer)
{
    for (size_t i = 0; i < offer->count; i++)
        offer->replicas[i]->siblings = 0;
    const struct link *link = offer->job->group->running.last;
    for (int seen = 0; link && seen < SIBLINGS_COUNTED; seen++, link = link->prev)
        CONTAINER_OF(link, struct job, sibling_link)->replica->siblings++;
}

/* Siblings are alike in length, so a long group on one replica would set the length of the wave. */
struct replica *place_fewest_tokens(struct sched *s, struct offer *offer)
{
    (void)s;
    count_siblings(offer);
    return best_of(offer, lighter);
}
