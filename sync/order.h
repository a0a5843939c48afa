/* The body of POST /tailgate/v1/sync. */
#pragma once

#include "engines/script.h"

#define SYNC_METHOD "disk"
#define SYNC_MODE "drain"

/* The error names the field. Free the order even on failure. */
bool sync_order_parse(struct str text, struct sync_order *order, struct error *error);
void sync_order_free(struct sync_order *order);
