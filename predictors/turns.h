/*
 * What episodes do: how long their tools take, how their contexts grow, and how many turns they have.
 *
 * Nothing says that an episode has ended. It is only idle for longer and longer, so each estimate allows for those that
 * are idle now, as Kaplan and Meier's does for patients who are still alive. Times are sorted into bins that are evenly
 * spaced in their logarithm, so no time scale is assumed.
 */
#pragma once

#include "base/util.h"

#define IDLE_BINS 96
#define TURN_BINS 128 /* Turns beyond the last bin are counted in it. */

/* All zeros has seen nothing. */
struct turn_counts {
    double came_back[IDLE_BINS], stayed_away[IDLE_BINS]; /* These count idle spells, by their age when last seen. */
    double went_on[TURN_BINS], stopped[TURN_BINS];       /* These count ended turns, by how many came before. */
    double turns, output_tokens, context_tokens;         /* These are sums over ended turns. */
    double returns, added_tokens;                        /* These are sums over later turns. */
};

/* All zeros expects no episode to come back. */
struct turn_forecast {
    double still_away[IDLE_BINS + 1];  /* This is the share of idle spells that last into each bin. */
    double ending_risk[TURN_BINS + 1]; /* This is the cumulative hazard of ending before each turn. */
    double return_share;               /* So many turns are followed by another. */
    double tool_seconds, output_tokens, added_tokens, context_tokens; /* These are means for one turn. */
    uint64_t patience_ns; /* An episode that is idle for longer is taken to have ended. */
};

size_t idle_bin(uint64_t idle_ns);
uint64_t idle_bin_end_ns(size_t bin);

/* A turn has ended, and older evidence fades with that. `turn` counts from 0, and is the one before the return. */
void turns_note_end(struct turn_counts *counts, double context_tokens, double output_tokens);
void turns_note_return(struct turn_counts *counts, uint32_t turn, uint64_t idle_ns, double added_tokens);

/* An episode will not come back after its turn number `turn`, counted from 0. */
void turns_note_last(struct turn_counts *counts, uint32_t turn);

/* These make a forecast in two steps, since the second needs the first to weigh the episodes that are idle now. */
void turns_forecast_tools(struct turn_forecast *forecast, const struct turn_counts *counts);
void turns_forecast_endings(struct turn_forecast *forecast, const struct turn_counts *counts);

/* The chance that an episode which has been idle for so long has another turn. */
double turns_return_chance(const struct turn_forecast *forecast, uint64_t idle_ns);

/* The hazard of ending that an episode has come through once it has had so many turns. */
double turns_risk(const struct turn_forecast *forecast, double turns);

/* How many more turns an episode that has had `turns` gets through before it has met so much more hazard. */
double turns_until_risk(const struct turn_forecast *forecast, double turns, double risk);
