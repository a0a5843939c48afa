/* Tells where engines are, seen from this host. Nothing here sends a packet, except to look up a name. */
#pragma once

#include "net/url.h"

/* Whether the engine runs on this host. A loopback URL means the daemon's host. False if that cannot be told. */
bool hosts_engine_is_here(const char *daemon_url, const char *engine_url);

/* Writes to `ours` the address of this host that routes to the engine, and says whether that is a loopback one. */
bool hosts_address_towards(const char *daemon_url, const char *engine_url, struct endpoint *ours, bool *loopback,
                           struct error *error);
