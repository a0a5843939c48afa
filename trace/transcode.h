/* Converts between JSON and msgpack. */
#pragma once

#include "trace/pack.h"

/*
 * Converts a client's body, which is one whole value. Numbers keep their value, NaN and infinities included. Fails for
 * what JSON cannot say: binary, extensions, keys that are not text.
 */
bool msgpack_to_json(struct str bytes, struct buf *json, struct error *error);

/* `json` has been checked. A whole number beyond 64 bits becomes a float. */
void json_to_msgpack(struct str json, struct buf *bytes);

/* Writes any value as a dump shows it: reals have six decimals, and what standard JSON cannot say is null. */
void dump_json_value(struct buf *out, const msgpack_object *value);
