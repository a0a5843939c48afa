/* Which request fields stand in the way of cutting a generation, or of splitting a request. */
#pragma once

#include "engines/body.h"

/* Judges a member that body.c does not read itself. */
void obstacles_note(struct obstacles *obstacles, enum route route, struct str text, struct json_span span);
