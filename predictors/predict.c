/* Chooses between a hint, siblings, history and recent samples for an expected length. */
#include "predictors/predict.h"

#define FIRST_GUESS_TOKENS 1024.0 /* It serves until a sample ends. All that matters is that all jobs get it. */
#define RECENT_SAMPLES 1024.0
#define HISTORY_AS_SIBLINGS 4.0 /* older weights drew the history, so it counts as no more siblings than this */

const char *prediction_source_name(enum prediction_source source)
{
    static const char *const names[] = {"prior", "history", "siblings", "hint"};
    return names[source];
}

static struct prediction unclipped(const struct evidence *evidence, const struct lengths *recent)
{
    if (evidence->hint_tokens) {
        double seen = lengths_mean(&evidence->siblings);
        return seen > evidence->hint_tokens ? (struct prediction){seen, PREDICTED_BY_SIBLINGS}
                                            : (struct prediction){evidence->hint_tokens, PREDICTED_BY_HINT};
    }
    struct lengths pooled = evidence->history;
    if (lengths_weight(&pooled) > HISTORY_AS_SIBLINGS)
        lengths_scale(&pooled, HISTORY_AS_SIBLINGS / lengths_weight(&pooled));
    lengths_merge(&pooled, &evidence->siblings);

    double prior = lengths_weight(recent) > 0 ? lengths_mean(recent) : FIRST_GUESS_TOKENS;
    double mean = lengths_mean(&pooled);
    if (pooled.exact_weight == 0 && mean < prior) /* nothing, or only lower bounds that the prior exceeds */
        return (struct prediction){prior, PREDICTED_BY_PRIOR};
    bool siblings = lengths_weight(&evidence->siblings) > 0;
    return (struct prediction){mean, siblings ? PREDICTED_BY_SIBLINGS : PREDICTED_BY_HISTORY};
}

struct prediction predict_length(const struct evidence *evidence, const struct lengths *recent, uint32_t max_tokens)
{
    struct prediction prediction = unclipped(evidence, recent);
    prediction.tokens = MIN(prediction.tokens, max_tokens);
    return prediction;
}

void predict_note_recent(struct lengths *recent, double tokens, bool lower_bound)
{
    lengths_scale(recent, 1 - 1 / RECENT_SAMPLES);
    lengths_add(recent, tokens, lower_bound);
}
