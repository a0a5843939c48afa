/* Writes the replies and the events of the Responses API and the Messages API. */
#pragma once

#include "sim/engine/engine.h"

/* A response that has not ended is written as it stands. */
void sim_write_agent_reply(const struct sim_generation *generation, struct buf *out);
void sim_write_agent_events(struct sim_generation *generation, struct buf *out);
