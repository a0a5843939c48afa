/*
 * A worker takes the rank `rank_offset + data-parallel index x GPUs of one replica + its place in that replica`. So
 * each engine is given a range, less what it adds by itself. The URLs of a whole deployment then share one offset,
 * and independent engines get cumulative ones.
 */
#include "sync/core/ranks.h"

#include <stdlib.h>
#include <string.h>

#define MAX_WORLD_SIZE (1 << 20)

static const char *family_of(const struct rank_holder *holder)
{
    return holder->topology.deployment ? holder->topology.deployment : holder->url;
}

static int by_place(const void *left, const void *right)
{
    const struct rank_holder *a = *(struct rank_holder *const *)left, *b = *(struct rank_holder *const *)right;
    int order = strcmp(family_of(a), family_of(b));
    if (order || a->topology.first_gpu == b->topology.first_gpu)
        return order ? order : strcmp(a->url, b->url);
    return a->topology.first_gpu < b->topology.first_gpu ? -1 : 1;
}

static bool check(const struct rank_holder *holder, const struct rank_holder *before, struct error *error)
{
    if (!holder->topology.gpus)
        return FAIL(error, "%s does not say how many GPUs it has: add ?gpus=N to its URL", holder->url);
    if (before && strcmp(family_of(before), family_of(holder)) == 0 &&
        (uint64_t)before->topology.first_gpu + before->topology.gpus > holder->topology.first_gpu)
        return FAIL(error,
                    "%s and %s are the same data-parallel rank of the deployment %s: list it once, or set ?dp_rank=",
                    before->url, holder->url, family_of(holder));
    return true;
}

uint32_t ranks_lay_out(struct rank_holder **holders, size_t count, bool counts_sender, struct error *error)
{
    qsort(holders, count, sizeof(struct rank_holder *), by_place);
    int64_t next = counts_sender;
    for (size_t i = 0; i < count; i++) {
        if (!check(holders[i], i ? holders[i - 1] : NULL, error))
            return 0;
        holders[i]->rank_offset = next - holders[i]->topology.first_gpu;
        next += holders[i]->topology.gpus;
    }
    if (next <= MAX_WORLD_SIZE)
        return (uint32_t)next;
    error_set(error, "the engines claim %lld GPUs, which cannot be right", (long long)next);
    return 0;
}
