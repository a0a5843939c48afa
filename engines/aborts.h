/* Tells an engine to stop one generation call, where the call may be held by any of its API processes. */
#pragma once

#include "engines/engine.h"

/* Asks the engine to stop a call, and does not wait: the call's own reply tells whether it did. */
void engine_abort(struct engine *engine, enum route route, const char *call_id);

/* A call has gone on long after its abort. For a while, the engine's aborts are taken to miss. */
void engine_abort_missed(struct engine *engine);

/* Whether an abort may reach the wrong API process. It is then sent several times, each on a new connection. */
static inline bool engine_aborts_may_miss(const struct engine *engine)
{
    return capabilities_aborts_may_miss(&engine->capabilities) || clock_now() < engine->aborts.distrusted_until_ns;
}
