/*
 * Watches the fields of a reply that tailgate does not know. A joined reply has only the last call's, which is right
 * for an id or a figure, and wrong for anything that grows with the tokens. A struct of zeros has seen none.
 */
#pragma once

#include "base/vec.h"
#include "protocol/reply.h"

struct unknown_fields {
    VEC(struct unknown_field) seen; /* It has each list or string of the last call that made a token. */
};

/* How many tokens the call made, and how many its whole sequence then had. */
struct call_size {
    uint32_t made_tokens, sequence_tokens;
};

void unknown_fields_free(struct unknown_fields *fields);

/* Takes one call's whole reply. Returns the name, for free(), of a field that grows with the tokens; else NULL. */
char *unknown_fields_find_growing(struct unknown_fields *fields, const struct reply *reply, struct call_size size);
