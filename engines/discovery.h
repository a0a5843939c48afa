/* What the fleet asks of a service that lists its engines. dynamo/roster.c provides these hooks. */
#pragma once

#include "base/buf.h"

struct engine;
struct fleet;
struct http_origin;

struct discovery_hooks {
    uint32_t routes; /* This has a bit for each generation route that a discovered engine serves. */
    void (*explain_route)(const char *path, struct buf *out); /* Says why no discovered engine serves that route. */

    /* `start` checks the options, and sets fleet->discovery. If it fails, there is nothing to stop. */
    bool (*start)(struct fleet *fleet, struct error *error);
    void (*stop)(struct fleet *fleet);

    /* What keeps the fleet from being known in full; NULL if nothing does. */
    const char *(*problem)(const struct fleet *fleet);
    bool (*has_listed)(const struct fleet *fleet); /* Whether the service has given any list yet. */

    /* Puts an engine from the state file in the fleet, if it is one that `save` wrote. */
    void (*recall)(struct fleet *fleet, struct str saved);

    /* The rest are called only for an engine that was discovered, which is one whose `worker` is set. */

    /* Why no generation can reach it, or NULL. */
    const char *(*obstacle)(const struct engine *engine);
    struct http_origin *(*generation_origin)(const struct engine *engine);

    /* Adds what the service knows to the capabilities that are in force. */
    void (*complete_capabilities)(struct engine *engine);

    /* Writes members of the engine's object in the state file. */
    void (*save)(const struct engine *engine, struct buf *json);
};

struct dynamo_options {
    const char *url, *frontend;
    uint64_t timeout_ns;
};
