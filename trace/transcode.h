/* Between JSON and msgpack, for clients that speak the latter. Numbers keep their value, NaN and infinities included.
 */
#pragma once

#include "trace/pack.h"

/* `bytes` is one whole value. Fails for what JSON cannot say: binary, extensions, keys that are not text. */
bool msgpack_to_json(struct str bytes, struct buf *json, struct error *error);

/* `json` has been checked. A whole number beyond 64 bits becomes a float. */
void json_to_msgpack(struct str json, struct buf *bytes);
