/* Writes the messages of a simulated SGLang's own route, /generate. */
#pragma once

#include "sim/engine/reply_parts.h"

void sim_put_sglang_versions(struct buf *out, const struct sim_choice *choice);
void sim_put_sglang_message(struct buf *out, const struct sim_view *view);
