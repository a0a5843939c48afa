/* Which request fields stand in the way of cutting a generation, or of splitting a request. */
#pragma once

#include "protocol/dialect.h"

#define UNKNOWN_DEFAULT_LIMIT "no max_tokens, and the engine's default is unknown"

/* Judges a member that body.c does not read itself. */
void cut_rules_note(struct cut_rules *cut_rules, enum route route, struct str text, struct json_span span);

/* Each names what is in the way, for the trace, when it returns false. Nothing is split for a NULL dialect. */
bool body_can_split(const struct body *body, const struct dialect *dialect, struct buf *why_not);
bool body_can_cut(const struct body *body, const struct prompt *prompt, const struct dialect *dialect,
                  struct buf *why_not);
