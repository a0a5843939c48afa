/* Reads an input from a trace dump. */
#pragma once

#include "base/hash.h"
#include "sim/offline/input.h"

bool input_read_jsonl(struct input *input, struct str text, struct error *error);
bool input_read_msgpack(struct input *input, const char *path, struct error *error);

/* A turn's request_key. `id` is the JSON of the request's id. */
static inline uint64_t trace_request_key(struct str id, uint32_t choice)
{
    return hash_str(id, choice);
}
