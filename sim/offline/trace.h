/* The rest of replay_trace.c is declared in replay_input.h. */
#pragma once

#include "base/hash.h"

/* A turn's request_key. `id` is the JSON of the request's id. */
static inline uint64_t trace_request_key(struct str id, uint32_t choice)
{
    return hash_str(id, choice);
}
