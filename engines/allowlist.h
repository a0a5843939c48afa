/* The hosts that an engine may be on when someone other than the operator's settings names it. */
#pragma once

#include "net/url.h"

/* Checks a list of names, `*.suffix`, addresses and CIDR ranges, separated by commas. */
bool allowlist_check(const char *list, struct error *error);

/* No name is looked up: a name matches only a name, and an address only an address. `list` may be NULL. */
bool allowlist_has(const char *list, const char *host);

/* Whether the host is `localhost`, or a loopback address. */
bool host_is_loopback(const char *host);
