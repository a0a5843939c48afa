/* What a set of finished samples says about length. All zeros is an empty set. */
#pragma once

#include "base/util.h"

/* A lower bound is a sample that was truncated or aborted: its true length is at least this. */
struct lengths {
    double exact_weight, exact_sum;
    double bound_weight, bound_sum;
};

void lengths_add(struct lengths *lengths, double tokens, bool lower_bound);
void lengths_merge(struct lengths *into, const struct lengths *from);
void lengths_scale(struct lengths *lengths, double factor);

static inline double lengths_weight(const struct lengths *lengths)
{
    return lengths->exact_weight + lengths->bound_weight;
}

/* Lower bounds can raise the mean, and never lower it. 0 for an empty set. */
double lengths_mean(const struct lengths *lengths);
