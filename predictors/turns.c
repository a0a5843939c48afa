#include "predictors/turns.h"

#include <math.h>

#define FIRST_BIN_NS 1e5
#define BINS_PER_DOUBLING 3
#define TURNS_REMEMBERED 16384
#define LATE_RETURNS 0.002 /* So many of the returns may come after the patience has run out, before its margin. */
#define PATIENCE_MARGIN 2
#define PRIOR_TURNS 8 /* A turn's own hazard is drawn towards that of the turns before it by so many observations. */
#define LEAST_HAZARD 0.005

size_t idle_bin(uint64_t idle_ns)
{
    return (size_t)fmin(BINS_PER_DOUBLING * log2(1 + (double)idle_ns / FIRST_BIN_NS), IDLE_BINS - 1);
}

uint64_t idle_bin_end_ns(size_t bin)
{
    return (uint64_t)(FIRST_BIN_NS * (exp2((double)(bin + 1) / BINS_PER_DOUBLING) - 1));
}

static void halve(double *values, size_t count)
{
    for (size_t i = 0; i < count; i++)
        values[i] /= 2;
}

void turns_note_end(struct turn_counts *counts, double context_tokens, double output_tokens)
{
    counts->turns++;
    counts->context_tokens += context_tokens;
    counts->output_tokens += output_tokens;
    if (counts->turns < TURNS_REMEMBERED)
        return;
    halve(counts->came_back, IDLE_BINS);
    halve(counts->stayed_away, IDLE_BINS);
    halve(counts->went_on, TURN_BINS);
    halve(counts->stopped, TURN_BINS);
    double *sums[] = {&counts->turns, &counts->output_tokens, &counts->context_tokens, &counts->returns,
                      &counts->added_tokens};
    for (size_t i = 0; i < COUNT_OF(sums); i++)
        *sums[i] /= 2;
}

void turns_note_return(struct turn_counts *counts, uint32_t turn, uint64_t idle_ns, double added_tokens)
{
    counts->came_back[idle_bin(idle_ns)]++;
    counts->went_on[MIN(turn, TURN_BINS - 1)]++;
    counts->returns++;
    counts->added_tokens += added_tokens;
}

void turns_note_last(struct turn_counts *counts, uint32_t turn)
{
    counts->stayed_away[IDLE_BINS - 1]++;
    counts->stopped[MIN(turn, TURN_BINS - 1)]++;
}

void turns_forecast_tools(struct turn_forecast *forecast, const struct turn_counts *counts)
{
    double at_risk = 0, seconds = 0, *away = forecast->still_away;
    for (size_t bin = 0; bin < IDLE_BINS; bin++)
        at_risk += counts->came_back[bin] + counts->stayed_away[bin];
    away[0] = 1;
    for (size_t bin = 0; bin < IDLE_BINS; bin++) {
        double came_back = counts->came_back[bin];
        away[bin + 1] = came_back > 0 ? away[bin] * fmax(1 - came_back / at_risk, 0) : away[bin];
        seconds += (away[bin] - away[bin + 1]) * ns_to_seconds(idle_bin_end_ns(bin));
        at_risk -= came_back + counts->stayed_away[bin];
    }
    double share = forecast->return_share = 1 - away[IDLE_BINS];
    size_t last = 0;
    while (away[last + 1] - away[IDLE_BINS] > LATE_RETURNS * share)
        last++;
    forecast->patience_ns = share > 0 ? PATIENCE_MARGIN * idle_bin_end_ns(last) : 0;
    forecast->tool_seconds = share > 0 ? seconds / share : 0;
    forecast->output_tokens = counts->output_tokens / fmax(counts->turns, 1);
    forecast->context_tokens = counts->context_tokens / fmax(counts->turns, 1);
    forecast->added_tokens = counts->added_tokens / fmax(counts->returns, 1);
}

void turns_forecast_endings(struct turn_forecast *forecast, const struct turn_counts *counts)
{
    double hazard = fmax(1 - forecast->return_share, LEAST_HAZARD);
    forecast->ending_risk[0] = 0;
    for (size_t turn = 0; turn < TURN_BINS; turn++) {
        double stopped = counts->stopped[turn];
        hazard = (stopped + PRIOR_TURNS * hazard) / (stopped + counts->went_on[turn] + PRIOR_TURNS);
        hazard = fmin(fmax(hazard, LEAST_HAZARD), 1 - LEAST_HAZARD);
        forecast->ending_risk[turn + 1] = forecast->ending_risk[turn] - log(1 - hazard);
    }
}

double turns_return_chance(const struct turn_forecast *forecast, uint64_t idle_ns)
{
    double away = forecast->still_away[idle_bin(idle_ns)];
    return away > 0 ? 1 - forecast->still_away[IDLE_BINS] / away : 0;
}

static double last_hazard(const struct turn_forecast *forecast)
{
    return fmax(forecast->ending_risk[TURN_BINS] - forecast->ending_risk[TURN_BINS - 1], LEAST_HAZARD);
}

double turns_risk(const struct turn_forecast *forecast, double turns)
{
    double known = fmin(turns, TURN_BINS);
    return forecast->ending_risk[(size_t)known] + (turns - known) * last_hazard(forecast);
}

double turns_until_risk(const struct turn_forecast *forecast, double turns, double risk)
{
    const double *risks = forecast->ending_risk;
    double goal = turns_risk(forecast, turns) + risk;
    if (goal >= risks[TURN_BINS])
        return TURN_BINS + (goal - risks[TURN_BINS]) / last_hazard(forecast) - turns;
    size_t low = (size_t)turns, high = TURN_BINS;
    while (low + 1 < high)
        *(risks[(low + high) / 2] <= goal ? &low : &high) = (low + high) / 2;
    return (double)low + (goal - risks[low]) / (risks[high] - risks[low]) - turns;
}
