#include "engines/speculation_advice.h"

#include "base/settings.h"
#include "engines/kind.h"

#include <stdio.h>

const char *speculation_advise(struct advised_engine engine, uint32_t depth, struct buf *flags)
{
    int index = choice_find(engine_kind_name, engine.kind);
    const struct engine_kind *kind = index < 0 ? NULL : engine_kind_at(index);
    if (!kind || !kind->suggest_speculation)
        return NULL;
    char release[RELEASE_BYTES] = "";
    if (engine.release.len)
        snprintf(release, sizeof release, "%.*s", STR_ARG(engine.release));
    return kind->suggest_speculation(capabilities_of(kind, release), depth, engine.slots, flags);
}
