/* Infers each group's distribution of lengths on a grid of bins, which are the unit of levels and offsets here. */
#include "predictors/forecast.h"

#include <math.h>
#include <string.h>

#define BINS_PER_DOUBLING 4
#define FIRST_TOKENS 4.0
#define BIN_RATIO 1.189207115002721 /* the fourth root of 2 */
#define NO_OFFSET (LENGTH_BINS - 1) /* the middle of the noise */

/* What is assumed until data outweighs it. */
#define FIRST_LEVEL 36.0 /* 2,048 tokens */
#define FIRST_SPREAD 7.0 /* levels differ by a factor of 3.4 */
#define FIRST_DRIFT 2.0  /* a level differs from its clue by a factor of 1.3 */
#define FIRST_NOISE 2.2  /* the scale of a Student's t with 4 degrees of freedom */
#define PRIOR_GROUPS 4.0 /* the assumptions count as so many groups, and so many samples */
#define PRIOR_SAMPLES 192.0

#define LEAST_SPREAD 0.6
#define WRONG_CLUES 0.03 /* the share of clues that are taken to say nothing */
#define GROUPS_REMEMBERED 512.0
#define NEGLIGIBLE 1e-5F

static double to_bins(double tokens)
{
    return fmin(fmax(BINS_PER_DOUBLING * log2(fmax(tokens, 1) / FIRST_TOKENS), 0), LENGTH_BINS - 1e-6);
}

static double to_tokens(double bins)
{
    return FIRST_TOKENS * exp2(bins / BINS_PER_DOUBLING);
}

static void shape_noise(struct population *population)
{
    double tail = 0, tails[NOISE_BINS];
    for (int i = NOISE_BINS; i-- > 0;)
        tails[i] = tail += population->noise_counts[i] + population->noise_prior[i];
    double scale = 1 / tail;
    for (int i = 0; i < NOISE_BINS; i++) {
        population->noise[i] = (float)((population->noise_counts[i] + population->noise_prior[i]) * scale);
        population->noise_tail[i] = (float)(tails[i] * scale);
    }
}

void population_init(struct population *population)
{
    *population = (struct population){0};
    for (int i = 0; i < NOISE_BINS; i++) {
        double z = (i - NO_OFFSET) / FIRST_NOISE, base = 1 + z * z / 4;
        population->noise_prior[i] = PRIOR_SAMPLES * 0.375 / FIRST_NOISE / (base * base * sqrt(base));
    }
    shape_noise(population);
}

static void regression_add(struct regression *into, const struct regression *from, double weight)
{
    into->count += weight * from->count;
    into->x += weight * from->x;
    into->y += weight * from->y;
    into->xx += weight * from->xx;
    into->xy += weight * from->xy;
    into->yy += weight * from->yy;
}

static struct regression sums_of(const struct population *population, enum clue clue)
{
    struct regression sums = population->past[clue];
    regression_add(&sums, &population->live[clue], 1);
    return sums;
}

static void add_normal(float *levels, double share, double mean, double variance)
{
    double spread = sqrt(fmax(variance, LEAST_SPREAD * LEAST_SPREAD));
    mean = fmin(fmax(mean, 0), LENGTH_BINS - 1);
    for (int i = (int)fmax(mean - 5 * spread, 0); i < LENGTH_BINS && i < mean + 5 * spread; i++) {
        float z = (float)((i - mean) / spread);
        levels[i] += (float)(share / spread) * expf(-z * z / 2);
    }
}

static void add_unknown_prior(float *levels, double share, const struct population *population)
{
    struct regression sums = sums_of(population, CLUE_NONE);
    double count = sums.count + PRIOR_GROUPS, mean = (sums.y + PRIOR_GROUPS * FIRST_LEVEL) / count;
    double squares = sums.yy - 2 * mean * sums.y + sums.count * mean * mean;
    add_normal(levels, share, mean, (squares + PRIOR_GROUPS * FIRST_SPREAD * FIRST_SPREAD) / count);
}

/* Clues are believed at first. If they prove wrong, the slope falls to 0; if lengths have drifted, the line moves. */
static void add_clued_prior(float *levels, double share, const struct population *population, enum clue clue, double x)
{
    struct regression sums = sums_of(population, clue);
    double count = sums.count + PRIOR_GROUPS, centre = sums.count > 0.5 ? sums.x / sums.count : x;
    double error = sums.y - sums.x, shift = error / count;
    double xx = sums.xx - centre * sums.x + PRIOR_GROUPS * FIRST_SPREAD * FIRST_SPREAD;
    double xe = sums.xy - sums.xx - centre * error, tilt = xe / xx;
    double squares = sums.yy - 2 * sums.xy + sums.xx - shift * error - tilt * xe;
    add_normal(levels, share, x + shift + tilt * (x - centre),
               (squares + PRIOR_GROUPS * FIRST_DRIFT * FIRST_DRIFT) / count);
}

static enum clue find_clue(const struct evidence *evidence, double *x)
{
    double tokens = evidence->hint_tokens ? evidence->hint_tokens : lengths_mean(&evidence->history);
    *x = to_bins(tokens) - 0.5; /* a level is the middle of its bin */
    return evidence->hint_tokens ? CLUE_HINT : tokens > 0 ? CLUE_HISTORY : CLUE_NONE;
}

static void normalise(float *levels)
{
    float sums[16] = {0}; /* several at a time, which the compiler may not do by itself for floats */
    for (int i = 0; i < LENGTH_BINS; i += 16)
        for (int j = 0; j < 16; j++)
            sums[j] += levels[i + j];
    for (int j = 0; j < 4; j++)
        sums[j] += sums[j + 4] + (sums[j + 8] + sums[j + 12]);
    float scale = 1 / (sums[0] + sums[1] + sums[2] + sums[3]);
    for (int i = 0; i < LENGTH_BINS; i++)
        levels[i] = levels[i] * scale + 1e-20F; /* never 0, and never a slow subnormal */
}

static void weigh_sibling(float *restrict levels, const struct population *population,
                          const struct sibling_progress *progress, int sibling)
{
    double bins = to_bins(progress->tokens[sibling]);
    int at = (int)bins + NO_OFFSET;
    bool finished = progress->finished >> sibling & 1;
    float own = finished ? 1 : (float)(floor(bins) + 1 - bins), beyond = finished ? 0 : 1;
    const float *noise = &population->noise[at], *tail = &population->noise_tail[at + 1];
    for (ptrdiff_t i = 0; i < LENGTH_BINS; i++)
        levels[i] *= own * noise[-i] + beyond * tail[-i];
    normalise(levels);
}

/* Each sample's own progress conditions its outlook, so the level must not count it as well: one is left out. */
static int furthest_unfinished(const struct sibling_progress *progress)
{
    int furthest = -1;
    for (int i = 0; i < TRACKED_SIBLINGS; i++)
        if (!(progress->finished >> i & 1) && progress->tokens[i] > (furthest < 0 ? 0 : progress->tokens[furthest]))
            furthest = i;
    return furthest;
}

static void spread_levels(struct forecast *restrict forecast, const struct population *population, const float *levels)
{
    memset(forecast->survival, 0, sizeof forecast->survival);
    for (int i = 0; i < LENGTH_BINS; i++) {
        const float *tail = &population->noise_tail[NO_OFFSET - i];
        float level = levels[i];
        if (level < NEGLIGIBLE)
            continue;
        for (int bin = 0; bin < LENGTH_BINS; bin++)
            forecast->survival[bin] += level * tail[bin];
    }
    forecast->survival[0] = 1;
}

static void infer(struct forecast *forecast, struct population *population, const struct evidence *evidence,
                  const struct sibling_progress *progress, float *levels, bool for_siblings)
{
    double x;
    enum clue clue = find_clue(evidence, &x);
    add_unknown_prior(levels, clue ? WRONG_CLUES : 1, population);
    if (clue)
        add_clued_prior(levels, 1 - WRONG_CLUES, population, clue, x);
    normalise(levels);
    int left_out = furthest_unfinished(progress);
    for (int i = 0; i < TRACKED_SIBLINGS; i++)
        if (progress->tokens[i] && i != left_out)
            weigh_sibling(levels, population, progress, i);
    if (for_siblings)
        spread_levels(forecast, population, levels);
    if (left_out >= 0)
        weigh_sibling(levels, population, progress, left_out);

    double y = 0, yy = 0;
    for (int i = 0; i < LENGTH_BINS; i++) {
        y += (double)levels[i] * i;
        yy += (double)levels[i] * i * i;
    }
    forecast->clue = clue;
    forecast->vote = (struct regression){0};
    regression_add(&forecast->vote, &(struct regression){1, x, y, x * x, x * y, yy},
                   left_out >= 0 || progress->finished);
}

/* Every group tells what levels are like, with a clue or without. */
static void cast_vote(struct regression *sums, const struct forecast *forecast, double weight)
{
    regression_add(&sums[CLUE_NONE], &forecast->vote, weight);
    if (forecast->clue)
        regression_add(&sums[forecast->clue], &forecast->vote, weight);
}

void forecast_update(struct forecast *forecast, struct population *population, const struct evidence *evidence,
                     const struct sibling_progress *progress)
{
    float levels[LENGTH_BINS] = {0};
    cast_vote(population->live, forecast, -1);
    infer(forecast, population, evidence, progress, levels, true);
    cast_vote(population->live, forecast, 1);
}

/* A sample that was stopped is spread over the offsets that it might have reached. */
static void learn_noise(struct population *population, const struct sibling_progress *progress, const float *levels)
{
    float drawn[NOISE_BINS] = {0}, reversed[LENGTH_BINS];
    double stopped[NOISE_BINS] = {0}, reaching = 0;
    for (int i = 0; i < LENGTH_BINS; i++)
        reversed[i] = levels[LENGTH_BINS - 1 - i];
    for (int i = 0; i < NOISE_BINS; i++)
        population->noise_counts[i] *= 1 - 1 / GROUPS_REMEMBERED;
    for (int sibling = 0; sibling < TRACKED_SIBLINGS; sibling++) {
        if (!progress->tokens[sibling])
            continue;
        int at = (int)to_bins(progress->tokens[sibling]) + NO_OFFSET;
        bool finished = progress->finished >> sibling & 1;
        for (int i = 0; finished && i < LENGTH_BINS; i++)
            drawn[at - (LENGTH_BINS - 1) + i] += reversed[i];
        for (int i = 0; !finished && i < LENGTH_BINS; i++)
            stopped[at - i] += levels[i] / population->noise_tail[at - i];
    }
    for (int i = 0; i < NOISE_BINS; i++) {
        reaching += stopped[i];
        population->noise_counts[i] += drawn[i] + reaching * population->noise[i];
    }
    shape_noise(population);
}

void forecast_retire(struct forecast *forecast, struct population *population, const struct evidence *evidence,
                     const struct sibling_progress *progress)
{
    float levels[LENGTH_BINS] = {0};
    cast_vote(population->live, forecast, -1);
    if (!progress->finished && furthest_unfinished(progress) < 0)
        return;
    infer(forecast, population, evidence, progress, levels, false);
    for (int clue = 0; clue < CLUES; clue++)
        regression_add(&population->past[clue], &population->past[clue], -1 / GROUPS_REMEMBERED);
    cast_vote(population->past, forecast, 1);
    if (progress->finished & (progress->finished - 1)) /* one sample cannot tell noise from level */
        learn_noise(population, progress, levels);
}

static double survival_at(const struct forecast *forecast, double bins)
{
    const float *around = &forecast->survival[(int)bins];
    return around[0] + (bins - floor(bins)) * (around[1] - around[0]);
}

double forecast_survival(const struct forecast *forecast, double tokens)
{
    return survival_at(forecast, to_bins(tokens));
}

double forecast_quantile(const struct forecast *forecast, double share)
{
    int bin = 0;
    while (bin + 1 < LENGTH_BINS && forecast->survival[bin + 1] > 1 - share)
        bin++;
    const float *around = &forecast->survival[bin];
    return to_tokens(bin + (around[0] - (1 - share)) / (around[0] - around[1]));
}

static inline void add_outcome(struct outlook *outlook, double chance, double remaining, double span)
{
    double steps = MIN(remaining, span), cube = remaining * remaining * remaining;
    double moment = chance * cube * cube * remaining;
    _Static_assert(URGENCY_POWER == 7, "pow() would take most of the scheduler's time");
    outlook->remaining += chance * remaining;
    outlook->squares += chance * remaining * remaining;
    outlook->moment += moment;
    outlook->next_moment += moment * remaining;
    outlook->steps += chance * steps;
    outlook->step_squares += chance * steps * steps;
}

struct outlook outlook_certain(double remaining, double span)
{
    struct outlook outlook = {0};
    add_outcome(&outlook, 1, fmax(remaining, 1), span);
    return outlook;
}

struct outlook forecast_outlook(const struct forecast *forecast, double made, double limit, double span)
{
    double bins = to_bins(made), alive = survival_at(forecast, bins), left = 1;
    double from = made, to = to_tokens(floor(bins) + 1);
    if (made >= to || made >= limit) /* beyond the bins, or by our estimate already over */
        return outlook_certain(fmin(made * (BIN_RATIO - 1), limit - made), span);
    struct outlook outlook = {0};
    for (int bin = (int)bins + 1; bin <= LENGTH_BINS && to < limit; bin++) {
        double still = forecast->survival[bin] / alive;
        add_outcome(&outlook, left - still, (from + to) / 2 - made, span);
        left = still;
        from = to;
        to *= BIN_RATIO;
    }
    add_outcome(&outlook, left, fmin(limit, to) - made, span);
    return outlook;
}
