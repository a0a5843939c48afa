#include "sync/core/checks.h"

#include "engines/hindrances.h"

static bool is_absent(const struct hindrance *hindrance, struct error *error)
{
    return !hindrance || FAIL(error, "%s: %s", hindrance->what, hindrance->fix);
}

bool check_access(const struct engine *engine, struct error *error)
{
    return is_absent(hindrance_to(engine, HINDERS_SYNCS), error);
}

bool check_reloading(const struct engine *engine, struct error *error)
{
    return is_absent(hindrance_to(engine, HINDERS_DISK_SYNCS), error);
}

bool check_joining(const struct engine *engine, struct error *error)
{
    return is_absent(hindrance_to(engine, HINDERS_JOINING), error);
}

/* NCCL does not reconcile its settings between ranks, and a group whose ranks differ hangs. */
bool check_peers(const struct engine *one, const struct engine *other, struct error *error)
{
    struct nccl_needs a = engine_nccl_needs(one), b = engine_nccl_needs(other);
    if (a.cumem == b.cumem && a.channels == b.channels)
        return true;
    return FAIL(error, "%s and %s set %s differently, so their group would hang: start them with the same %s", one->url,
                other->url, a.cumem != b.cumem ? "NCCL_CUMEM_ENABLE" : "NCCL_MAX_NCHANNELS",
                a.cumem != b.cumem ? "--enable-symm-mem and --moe-a2a-backend"
                                   : "--enable-deterministic-inference and --tp-size");
}
