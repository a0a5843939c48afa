/* The body of POST /tailgate/v1/waves. Reading it touches nothing that the loop changes, so a worker can do that. */
#pragma once

#include "dispatch/request/request.h"

struct wave_item {
    struct request request;
    struct wave_call *call; /* The route sets it when it submits the item. */
    struct hints hints;     /* The name of the wave is borrowed from the wave_request. */
    uint32_t samples;
};

struct wave_request {
    /* The caller sets these. */
    const struct policy *policy;
    struct http_message message;
    uint32_t served_routes; /* It has a bit for each route that some engine may serve. */

    bool msgpack;
    char *name;
    struct wave_item *items;
    size_t item_count;
    uint64_t samples;
};

/* The error names the item by its index. */
bool wave_request_read(struct wave_request *wave, struct error *error);

/* Call it after a failure to read, too. The items' requests must have been released. */
void wave_request_free(struct wave_request *wave);
