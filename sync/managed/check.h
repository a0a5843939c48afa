/* The check phase, while the fleet still serves: the checkpoint, then each engine, then the layout of ranks. */
#pragma once

#include "sync/managed/sync.h"

void check_begin(struct sync *sync);

/* Every engine has reported. This settles who takes part, in which groups, and in which mode. */
void check_end(struct sync *sync);
