/* The URL of a Redis server, as TAILGATE_REDIS_URL gives it. */
#pragma once

#include "net/url.h"

/* All zeros is none. */
struct redis_url {
    bool given;
    struct endpoint endpoint;
    char socket_path[108]; /* used instead of `endpoint`, unless empty */
    char user[128], password[512];
    uint32_t database;
};

bool redis_url_parse(struct str text, struct redis_url *url, struct error *error);
