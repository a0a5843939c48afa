/* Remembers which engine made each of the latest responses of the Responses API. All zeros is an empty table. */
#pragma once

#include "base/map.h"
#include "base/str.h"

#define RESPONSES_REMEMBERED 65536

struct response_home {
    uint64_t key;
    uint64_t chain;   /* The responses of one episode share this. It is 0 if tailgate has not named the episode. */
    uint32_t replica; /* This is the id of one of the engine's replicas. */
};

struct response_homes {
    struct response_home *ring; /* A new one takes the place of the oldest. */
    size_t next;
    struct map by_key;
};

void response_homes_add(struct response_homes *homes, struct str id, uint32_t replica, uint64_t chain);

/* The result is NULL for an id that is unknown or forgotten. It is valid until the next addition. */
const struct response_home *response_homes_find(const struct response_homes *homes, struct str id);

void response_homes_free(struct response_homes *homes);
