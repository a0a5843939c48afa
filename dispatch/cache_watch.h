/* Warns, once, if a trainer changes the weights and neither flushes the prefix cache nor changes its cache_salt. */
#pragma once

#include "protocol/body.h"

struct cache_watch {
    bool cache_is_old; /* The prefix cache may have outlived the weights. A flush clears this. */
    bool salt_changed, warned;
    uint64_t requests_on_version;
    uint64_t salt, earlier_salt; /* These are hashes, and 0 for none. */
};

void cache_watch_weights_changed(struct cache_watch *watch, bool flushed);

/* A generation request has come while admission is open. */
void cache_watch_request(struct cache_watch *watch, const struct body *body);
