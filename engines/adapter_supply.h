/*
 * Brings each engine's adapters into line with the fleet's, one call at a time, and tries again for as long as that
 * fails. It also labels an engine that has no label, since a restart then shows.
 */
#pragma once

#include "engines/engine.h"

void supply_init(struct engine *engine);
void supply_free(struct engine *engine);

/* Makes the next call, if one is due. */
void supply_tend(struct engine *engine);

/* Does the same without waiting out the pause after a failure. */
void supply_hurry(struct engine *engine);

/* A probe has succeeded. Call it before weights_on_poll(), which forgets the signs of a restart. */
void supply_on_poll(struct engine *engine);

/* The engine may have restarted unseen. */
void supply_doubt(struct engine *engine);

/* Fills in the call that unloads an adapter from the call's engine. */
void supply_ask_unload(struct admin_call *call, const char *name);
