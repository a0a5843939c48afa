/* Tells where engines are, seen from this host. Nothing here sends a packet, except to look up a name. */
#pragma once

#include "net/url.h"

struct engine_route {
    struct endpoint ours; /* the address of this host that routes to the engine */
    bool loopback;        /* That address is a loopback one. */
    bool is_here;         /* The engine runs on this host. */
};

/* A loopback URL of an engine means the daemon's host. */
bool hosts_route(const char *daemon_url, const char *engine_url, struct engine_route *route, struct error *error);
