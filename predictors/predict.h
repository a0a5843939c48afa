/* The expected length of a sample, from the best evidence at hand. */
#pragma once

#include "predictors/lengths.h"

enum prediction_source { PREDICTED_BY_PRIOR, PREDICTED_BY_HISTORY, PREDICTED_BY_SIBLINGS, PREDICTED_BY_HINT };

struct prediction {
    double tokens;
    enum prediction_source source;
};

/* What is known about one group. */
struct evidence {
    uint32_t hint_tokens;    /* the caller's prediction; 0 for none */
    struct lengths history;  /* its history as it was when the group began */
    struct lengths siblings; /* the samples that have finished in this wave */
};

const char *prediction_source_name(enum prediction_source source);

/* `recent` is what samples of any prompt have come to lately. */
struct prediction predict_length(const struct evidence *evidence, const struct lengths *recent, uint32_t max_tokens);

/* Adds a sample to `recent`, in which older ones fade. */
void predict_note_recent(struct lengths *recent, double tokens, bool lower_bound);
