/* Asks an engine's kind what stands in the way of a sync. */
#include "engines/hindrances.h"

#include "engines/engine.h"

static const struct sync_calls *calls_of(const struct engine *engine)
{
    static const struct sync_calls none;
    const struct engine_kind *kind = engine->capabilities.kind;
    return kind && kind->sync ? kind->sync : &none;
}

const struct hindrance *hindrance_to(const struct engine *engine, enum hindered what)
{
    return calls_of(engine)->hindrance ? calls_of(engine)->hindrance(engine, what) : NULL;
}

const struct hindrance *hindrance_behind_status(const struct engine *engine, int status)
{
    static const struct hindrance other_key = {
        "it refuses admin calls that lack its key",
        "set TAILGATE_ENGINE_TOKEN to the engine's --api-key, or to the key of the proxy in front of it"};
    if (status != 401 && status != 403)
        return NULL;
    const struct hindrance *own = status == 401 ? calls_of(engine)->behind_401 : calls_of(engine)->behind_403;
    return own ? own : &other_key;
}
