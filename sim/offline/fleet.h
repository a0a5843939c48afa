/* A fleet in words: "6xqwen3-8b,2xqwen3-8b:slowdown=1.7:kv_tokens=211000". */
#pragma once

#include "base/str.h"
#include "sim/model.h"

#define FLEET_DEFAULT "8xqwen3-8b"

/* Appends the hardware of each replica. */
bool fleet_parse(struct str text, hardware_vec *fleet, struct error *error);

/* Whether the model can run it. */
bool hardware_is_sound(const struct hardware *hardware);
