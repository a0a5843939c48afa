/* The body of POST /tailgate/v1/waves. Reading it touches nothing that the loop changes, so a worker can do that. */
#pragma once

#include "dispatch/request/request.h"

struct wave_item {
    struct request request;
    struct wave_call *call; /* The route sets it when it submits the item. */
    struct hints hints;     /* The name of the wave is borrowed from the wave_request. */
    uint32_t index, samples;
};

#define ITEM_BYTES (sizeof(struct wave_item) + GROUP_BYTES)

struct wave_request {
    /* The caller sets these. */
    const struct policy *policy;
    struct http_message message;
    uint32_t served_routes; /* It has a bit for each route that some engine may serve. */
    size_t most_slots;      /* No more items than this are kept decoded, unless some have ids by which to abort them. */

    bool sound, msgpack;
    struct error error; /* If it is not sound, this says why, and names the item by its index. */
    char *name;
    struct hints defaults; /* Each item begins with these, which hold no names. */
    struct wave_item *items;
    size_t slots, item_count;
    size_t decoded;         /* So many items have had a slot. */
    struct str later;       /* These are the others, for json_next(). */
    VEC(struct str) models; /* Its items name these, as JSON strings. */
    int route;
    uint64_t samples;
};

/* Both take a wave_request on the heap, as a task's job. Its items' requests must be released before it is freed. */
void wave_request_read(void *arg);
void wave_request_free(void *arg);

/* Decodes the next item into the slot of one that has been released. Returns false if there is none. */
bool wave_request_reuse_slot(struct wave_request *wave, struct wave_item *slot);
