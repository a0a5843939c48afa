/* Writes the reply to a generation. */
#pragma once

#include "sim/engine/engine.h"

/* These write the frames of what is new, or the whole reply. */
void sim_write_frames(struct sim_generation *generation, struct buf *out);
void sim_write_reply(struct sim_generation *generation, struct buf *out);

/* Call it before the label changes: the output so far keeps the old one. */
void sim_close_spans(struct sim_engine *engine);
