/* The body of POST /tailgate/v1/waves. Reading it touches nothing of the daemon's, so a large one is read off the loop.
 */
#pragma once

#include "dispatch/request/request.h"

struct wave_item {
    struct request request;
    struct wave_request *order;
    struct hints hints; /* its wave's name belongs to the order */
    uint32_t samples;
};

struct wave_request {
    /* The caller sets these. */
    const struct daemon *daemon; /* for its policy, which never changes */
    struct http_message message;
    uint32_t served_routes; /* a bit for each */

    bool msgpack;
    char *wave;
    struct wave_item *items;
    size_t item_count;
    uint64_t samples;
};

/* The error names the item by its index. */
bool wave_request_read(struct wave_request *order, struct error *error);

/* Also after a failure. Its requests have been released. */
void wave_request_free(struct wave_request *order);
