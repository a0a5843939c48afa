/* The parts of SGLang's sync that its probes share. */
#pragma once

#include "engines/kind.h"

extern const struct sync_calls sglang_sync;

/* `info` is the answer to /server_info. */
void sglang_read_parallelism(struct engine *engine, struct str info);

/* An `ask` that adds the route which shows the label, and its `read`. */
bool sglang_ask_for_label(const struct step_context *context, struct admin_call *call);
enum step_verdict sglang_read_label(const struct step_context *context);
