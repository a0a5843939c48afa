/*
 * The transfer of engines that reload from disk. A reload that fails can leave an engine half-loaded, so a checkpoint
 * that nothing vouches for is first tried on one engine. If that one says no, the others keep their weights and serve.
 */
#pragma once

#include "sync/managed/sync.h"

void reload_begin(struct sync *sync);

/* If every reload has failed, this adds the remedy to the sync's error. */
void reload_advise(struct sync *sync);
