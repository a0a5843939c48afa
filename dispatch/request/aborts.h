/* A trainer's abort also ends what waits in tailgate, in the engine's own format and with the tokens that it holds. */
#pragma once

#include "base/str.h"

struct daemon;

void aborts_mark_until(struct daemon *daemon, uint64_t serial);

/* Marks the samples that a drain is waiting for. */
void aborts_mark_holdouts(struct daemon *daemon);

/* Marks the samples that a trainer's call to an engine's abort route names. */
void aborts_mark_named(void *daemon, struct str path, struct str json);

/* Ends the marked samples that wait. Call it before anything is placed, whenever `daemon->aborts_due`. */
void aborts_sweep(struct daemon *daemon);

/* For `daemon->abort_timer`: an abort can overtake the call that it is meant for, so it is sent again. */
void aborts_repeat(void *arg);
