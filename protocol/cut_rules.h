/* Which request fields stand in the way of cutting a generation, or of splitting a request. */
#pragma once

#include "protocol/body.h"

/* Judges a member that body.c does not read itself. */
void cut_rules_note(struct cut_rules *cut_rules, enum route route, struct str text, struct json_span span);
