/* Which request fields stand in the way of cutting a generation, or of splitting a request. */
#pragma once

#include "protocol/dialect.h"
#include "protocol/resumption.h"

/* Returns a bit for each enum resumption that the sample needs. */
uint32_t body_needs(const struct body *body, const struct prompt *prompt);

/* Judges a member that body.c does not read itself. */
void cut_rules_note(struct cut_rules *cut_rules, enum route route, struct str text, struct json_span span);

/* Each names what is in the way, for the trace, when it returns false. Nothing is split for a NULL dialect. */
bool body_can_split(const struct body *body, const struct dialect *dialect, struct buf *why_not);
bool body_can_cut(const struct body *body, const struct dialect *dialect, struct buf *why_not);
