/* A trainer's abort also ends what waits in tailgate, in the engine's own format and with the tokens that it holds. */
#pragma once

#include "dispatch/state.h"

/* These mark every sample; those that a drain waits for; or those that a call to an engine's abort route names. */
void aborts_mark_all(void *arg);
void aborts_mark_holdouts(void *arg);
void aborts_mark_named(void *arg, struct str path, struct str json);

struct request;
void aborts_mark_request(struct request *request);

/* Ends the marked samples that wait. Call it before anything is placed. */
void aborts_sweep(struct daemon *daemon);

/* This is for `daemon->abort_timer`. An abort can overtake the call that it is meant for, so it is sent again. */
void aborts_repeat(void *arg);
