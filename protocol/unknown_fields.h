/*
 * Watches the fields of a reply that tailgate does not know. A joined reply has only the last call's, which is right
 * for an id or a figure, and wrong for anything that grows with the tokens.
 */
#pragma once

#include "base/vec.h"
#include "protocol/reply.h"

/* It has each list or string of the last call that made a token. */
typedef VEC(struct unknown_field) unknown_fields;

/* How many tokens the call made, and how many its whole sequence then had. */
struct call_size {
    uint32_t made_tokens, sequence_tokens;
};

/* Takes one call's whole reply. Returns the name, for free(), of a field that grows with the tokens; else NULL. */
char *unknown_fields_find_growing(unknown_fields *seen, const struct reply *reply, struct call_size size);
