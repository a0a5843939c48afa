/*
 * Least squares of relative errors, with no term below zero. A step that took far longer than its like (a compilation,
 * a collection, a profile) counts only up to a bound. A term that the steps cannot tell from the others, as when the
 * batch never changed, keeps its typical proportion.
 */
#include "sim/offline/step_fit.h"

#include "scheduler/cost.h"

#include <math.h>

#define ROUNDS 6
#define SWEEPS 5000
#define OUTLIER 3.0
#define PRIOR_WEIGHT 1e-5 /* against a weight of 1 for all the steps together */

/* In units of the typical proportions, which puts the terms on one scale. */
static void terms_of(const struct exact_step *step, double x[COST_TERMS])
{
    x[0] = 1;
    x[1] = typical_proportions.sequence * step->decode_requests;
    x[2] = typical_proportions.context_token * step->decode_context;
    x[3] = typical_proportions.prefill_token * step->prefill_tokens;
}

static double predict(const double sizes[COST_TERMS], const double x[COST_TERMS])
{
    double seconds = 0;
    for (int i = 0; i < COST_TERMS; i++)
        seconds += sizes[i] * x[i];
    return seconds;
}

/* The geometric mean of the times over the typical ones. */
static double typical_scale(const struct exact_step *steps, size_t count)
{
    double x[COST_TERMS], sum = 0;
    for (size_t k = 0; k < count; k++) {
        terms_of(&steps[k], x);
        sum += log(steps[k].seconds / (x[0] + x[1] + x[2] + x[3]));
    }
    return exp(sum / (double)count);
}

static void refit(const struct exact_step *steps, size_t count, double sizes[COST_TERMS])
{
    double xx[COST_TERMS][COST_TERMS] = {{0}}, xy[COST_TERMS] = {0}, x[COST_TERMS];
    for (size_t k = 0; k < count; k++) {
        terms_of(&steps[k], x);
        double expected = predict(sizes, x), seconds = fmin(steps[k].seconds, OUTLIER * expected);
        double weight = 1 / (expected * expected * (double)count);
        for (int i = 0; i < COST_TERMS; i++) {
            xy[i] += weight * x[i] * seconds;
            for (int j = 0; j < COST_TERMS; j++)
                xx[i][j] += weight * x[i] * x[j];
        }
    }
    for (int i = 0; i < COST_TERMS; i++) {
        double pull = PRIOR_WEIGHT / (sizes[i] * sizes[i]);
        xx[i][i] += pull;
        xy[i] += pull * sizes[i];
    }
    double before[COST_TERMS] = {sizes[0], sizes[1], sizes[2], sizes[3]};
    for (int sweep = 0; sweep < SWEEPS * COST_TERMS; sweep++) {
        int i = sweep % COST_TERMS;
        sizes[i] = fmax(sizes[i] + (xy[i] - predict(sizes, xx[i])) / xx[i][i], before[i] / 100);
    }
}

void step_fit(const struct exact_step *steps, size_t count, struct hardware *hardware)
{
    double scale = typical_scale(steps, count), sizes[COST_TERMS] = {scale, scale, scale, scale};
    for (int round = 0; round < ROUNDS; round++)
        refit(steps, count, sizes);
    hardware->step_seconds = sizes[0];
    hardware->sequence_seconds = sizes[1] * typical_proportions.sequence;
    hardware->context_token_seconds = sizes[2] * typical_proportions.context_token;
    hardware->prefill_token_seconds = sizes[3] * typical_proportions.prefill_token;
}
