/* A trainer's abort also ends what waits in tailgate, in the engine's own format and with the tokens that it holds. */
#pragma once

#include "base/str.h"

struct daemon;

void aborts_mark_until(struct daemon *daemon, uint64_t serial);

/* Marks the samples that a drain is waiting for. */
void aborts_mark_holdouts(struct daemon *daemon);

/* By the body of SGLang's /abort_request, or else of vLLM's /abort_requests. */
void aborts_mark(struct daemon *daemon, struct str json, bool sglang);

/* Ends the marked samples that wait. Call it before anything is placed, whenever `daemon->aborts_due`. */
void aborts_sweep(struct daemon *daemon);

/* For `daemon->abort_timer`: an abort can overtake the call that it is meant for, so it is sent again. */
void aborts_repeat(void *arg);
