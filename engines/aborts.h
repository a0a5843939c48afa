/* Calls to an engine that nobody waits for, of which most are aborts. */
#pragma once

#include "engines/engine.h"

/* Makes a call whose answer does not matter, and takes over its buffers. */
void engine_send(struct engine *engine, struct admin_message call);

/* Asks the engine to stop a call, and does not wait: the call's own reply tells whether it did. */
void engine_abort(struct engine *engine, enum route route, const char *call_id);

/* A call has gone on long after its abort. For a while, the engine's aborts are taken to miss. */
void engine_abort_missed(struct engine *engine);

/* Whether an abort may reach the wrong API process. It is then sent several times, each on a new connection. */
bool engine_aborts_may_miss(const struct engine *engine);

void errands_start(struct engine *engine);
void errands_stop(struct engine *engine);
