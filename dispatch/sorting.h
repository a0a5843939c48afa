/* Puts each engine in the pool of its model. An engine that moves leaves one fleet, and is added to another afresh. */
#pragma once

#include "dispatch/pools.h"

/* The engine has just been described, and has served nothing since. Returns NULL if it may serve here, or else why not.
 */
const char *sorting_on_described(struct daemon *pool, struct engine *engine);

/* Moves an engine whose URL names its pool, which need not wait until it answers. Returns the engine where it now is.
 */
struct engine *sorting_on_added(struct daemon *pool, struct engine *engine);

/* Every saved pool has been opened. Returns false if one more was needed, and could not be. */
bool sorting_on_start(struct pools *pools, struct error *error);
