/* Estimates, from a wave record alone, how long the wave would have taken with speculation. */
#pragma once

#include "trace/fields.h"

/* Adds the member `speculation` to the JSON object in `out`, unless the record holds no replays. */
void speculation_gain_write(const msgpack_object *wave, struct buf *out);
