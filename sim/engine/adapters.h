/* A simulated engine's LoRA adapters. An adapter is only a path, on which the tokens of its requests depend. */
#pragma once

#include "sim/engine/engine.h"

/* Returns NULL for a name that was never loaded. */
struct sim_adapter *sim_adapter_find(const struct sim_engine *engine, struct str quoted_name);

/* `body` names the adapter. These two return why they could not do it, or NULL. */
const char *sim_adapter_load(struct sim_engine *engine, struct str body);
const char *sim_adapter_unload(struct sim_engine *engine, struct str body);
void sim_adapters_free(struct sim_engine *engine);
