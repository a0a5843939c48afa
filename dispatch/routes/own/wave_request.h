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

    bool sound, msgpack;
    struct error error; /* If it is not sound, this says why, and names the item by its index. */
    char *name;
    struct wave_item *items;
    size_t item_count;
    uint64_t samples;
};

/* Both take a wave_request on the heap, as a task's job. Its items' requests must be released before it is freed. */
void wave_request_read(void *arg);
void wave_request_free(void *arg);
