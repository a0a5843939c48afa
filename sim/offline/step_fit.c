/*
 * Least squares of relative errors, with no term below zero. A step that took far longer than its like (a compilation,
 * a collection, a profile) is left out. If the replica's speed changed, the steps before that are brought to its later
 * speed. A term that the steps cannot tell from the others, as when the batch never changed, keeps its typical
 * proportion.
 */
#include "sim/offline/step_fit.h"

#include "predictors/median.h"
#include "scheduler/cost.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

#define ROUNDS 6 /* Outliers are only clipped in the first half of them, while the fit is rough. */
#define MOST_SPELLS 8
#define LEAST_SPELL 25
#define CHANGED 1.25 /* A lasting change by a smaller factor may be an error of the model. */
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

static void refit(const struct exact_step *steps, size_t count, bool drop_outliers, double sizes[COST_TERMS])
{
    double xx[COST_TERMS][COST_TERMS] = {{0}}, xy[COST_TERMS] = {0}, x[COST_TERMS];
    for (size_t k = 0; k < count; k++) {
        terms_of(&steps[k], x);
        double expected = predict(sizes, x), seconds = fmin(steps[k].seconds, OUTLIER * expected);
        if (drop_outliers && seconds < steps[k].seconds)
            continue;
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

static double log_error(const struct exact_step *step, const double sizes[COST_TERMS])
{
    double x[COST_TERMS];
    terms_of(step, x);
    return log(step->seconds / predict(sizes, x));
}

static double median_error(const struct exact_step *steps, size_t count, const double sizes[COST_TERMS])
{
    double *errors = mem_zalloc(count * sizeof *errors);
    for (size_t k = 0; k < count; k++)
        errors[k] = log_error(&steps[k], sizes);
    double median = median_of(errors, count);
    free(errors);
    return median;
}

static double clipped_error(const struct exact_step *step, const double sizes[COST_TERMS])
{
    return fmin(fmax(log_error(step, sizes), -log(OUTLIER)), log(OUTLIER));
}

/* The step that best splits the errors into two levels far apart, and leaves enough steps after it for a fit; or 0. */
static size_t find_change(const struct exact_step *steps, size_t count, const double sizes[COST_TERMS])
{
    double mean = 0, sum = 0, best = 0;
    size_t change = 0;
    for (size_t k = 0; k < count; k++)
        mean += clipped_error(&steps[k], sizes) / (double)count;
    for (size_t k = 1; k + STEPS_FOR_A_FIT <= count; k++) {
        sum += clipped_error(&steps[k - 1], sizes) - mean;
        double difference = sum / (double)k + sum / (double)(count - k);
        if (k >= LEAST_SPELL && fabs(difference) > log(CHANGED) && sum * difference > best) {
            best = sum * difference;
            change = k;
        }
    }
    return change;
}

/* These are the steps at which the speed changed, in order, with 0 before them. */
struct spells {
    size_t starts[MOST_SPELLS], count;
};

static void add_spell(struct spells *spells, size_t start)
{
    size_t at = spells->count++;
    for (; at && spells->starts[at - 1] > start; at--)
        spells->starts[at] = spells->starts[at - 1];
    spells->starts[at] = start;
}

/* Brings each spell to the speed of the last. The fit takes up part of a change, so the two are settled in turns. */
static void fit_spells(struct exact_step *steps, size_t count, const struct spells *spells, double sizes[COST_TERMS])
{
    size_t last = spells->starts[spells->count - 1];
    for (int round = 0; round < ROUNDS; round++) {
        double level = last ? median_error(steps + last, count - last, sizes) : 0;
        for (size_t i = 0; i + 1 < spells->count; i++) {
            size_t start = spells->starts[i], end = spells->starts[i + 1];
            double factor = end > start ? exp(level - median_error(steps + start, end - start, sizes)) : 1;
            for (size_t k = start; k < end; k++)
                steps[k].seconds = (float)fmin(fmax(steps[k].seconds * factor, FLT_MIN), FLT_MAX);
        }
        refit(steps, count, round >= ROUNDS / 2, sizes);
    }
}

void step_fit(struct exact_step *steps, size_t count, struct hardware *hardware)
{
    double scale = typical_scale(steps, count), sizes[COST_TERMS] = {scale, scale, scale, scale};
    struct spells spells = {0};
    size_t change = 0;
    do {
        add_spell(&spells, change);
        fit_spells(steps, count, &spells, sizes);
    } while (spells.count < MOST_SPELLS && (change = find_change(steps, count, sizes)));
    hardware->step_seconds = sizes[0];
    hardware->sequence_seconds = sizes[1] * typical_proportions.sequence;
    hardware->context_token_seconds = sizes[2] * typical_proportions.context_token;
    hardware->prefill_token_seconds = sizes[3] * typical_proportions.prefill_token;
}
