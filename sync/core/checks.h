/* What would make an update fail or hang, found before it touches any engine. Each error gives the remedy. */
#pragma once

#include "engines/engine.h"

/* Whether the engine takes admin calls from tailgate at all. */
bool check_access(const struct engine *engine, struct error *error);

/* Whether the engine can reload a checkpoint from disk; and whether it can join an NCCL group of its own kind. */
bool check_reloading(const struct engine *engine, struct error *error);
bool check_joining(const struct engine *engine, struct error *error);

/* Whether the two can be in one NCCL group. */
bool check_peers(const struct engine *one, const struct engine *other, struct error *error);
