/* Which request fields stand in the way of cutting a generation, or of splitting a request. */
#pragma once

#include "protocol/dialect.h"

/* What only some engines can continue after a cut. Each kind's `why_not_resumed` says whether one of its engines can.
 */
enum resumption {
    RESUME_CHAT,
    RESUME_TOOLS,
    RESUME_SKIPPED_SPECIALS, /* It is a chat without tools, whose text is to have no special tokens. */
    RESUME_DEFAULT_PENALTY,  /* It is a chat that leaves its repetition penalty to the engine. */
    RESUME_TEXT,
    RESUME_SEED,
    RESUME_STOPS,
    RESUME_STOPS_IN_IDS, /* It has stop strings, and its reply has no text. */
    RESUMPTIONS,
};

/* Returns a bit for each of those that the sample needs. */
uint32_t body_needs(const struct body *body, const struct prompt *prompt);

/* Judges a member that body.c does not read itself. */
void cut_rules_note(struct cut_rules *cut_rules, enum route route, struct str text, struct json_span span);

/* Each names what is in the way, for the trace, when it returns false. Nothing is split for a NULL dialect. */
bool body_can_split(const struct body *body, const struct dialect *dialect, struct buf *why_not);
bool body_can_cut(const struct body *body, const struct dialect *dialect, struct buf *why_not);
