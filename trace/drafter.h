/*
 * Replays an output against a suffix drafter, to find how many steps an engine that speculates would have needed.
 *
 * The drafter takes the longest run of up to DRAFTER_MATCH_TOKENS that ends the text so far and has stood earlier in
 * the prompt or the output, at its latest place. What followed it there is the draft, filled up with the last token. An
 * engine accepts such a token exactly when it would have sampled it, so the replay holds at any temperature. These are
 * the rules of vLLM 0.35's method `suffix` (after SuffixDecoding, arXiv:2411.04975), without other requests' outputs.
 */
#pragma once

#include "base/util.h"

#define DRAFTER_MATCH_TOKENS 24
#define DRAFT_DEPTHS 8

/* This is all that is kept of the outputs. */
struct draft_tally {
    uint64_t samples, tokens;
    uint64_t steps[DRAFT_DEPTHS]; /* The first is for drafts of one token. */
};

/* `tokens` holds the prompt and then the output, which must not be empty. It takes at most 65 bytes for each token. */
struct draft_tally drafter_replay(const uint32_t *tokens, uint32_t prompt_tokens, uint32_t count);

void draft_tally_add(struct draft_tally *into, const struct draft_tally *from);
