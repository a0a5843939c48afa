/* Weighted sums of exact lengths and of lower bounds. */
#include "predictors/lengths.h"

void lengths_add(struct lengths *lengths, double tokens, bool lower_bound)
{
    if (!lower_bound) {
        lengths->exact_weight++;
        lengths->exact_sum += tokens;
    } else if (tokens >= lengths_mean(lengths)) { /* a bound below the mean would only dilute the others */
        lengths->bound_weight++;
        lengths->bound_sum += tokens;
    }
}

void lengths_merge(struct lengths *into, const struct lengths *from)
{
    into->exact_weight += from->exact_weight;
    into->exact_sum += from->exact_sum;
    into->bound_weight += from->bound_weight;
    into->bound_sum += from->bound_sum;
}

void lengths_scale(struct lengths *lengths, double factor)
{
    lengths->exact_weight *= factor;
    lengths->exact_sum *= factor;
    lengths->bound_weight *= factor;
    lengths->bound_sum *= factor;
}

double lengths_mean(const struct lengths *lengths)
{
    double weight = lengths_weight(lengths);
    double pooled = weight > 0 ? (lengths->exact_sum + lengths->bound_sum) / weight : 0;
    double exact = lengths->exact_weight > 0 ? lengths->exact_sum / lengths->exact_weight : 0;
    return MAX(pooled, exact);
}
