/* Watches for what a trainer does without telling us, and for what it may be getting wrong. */
#pragma once

#include "net/loop.h"

struct daemon;
struct request;

struct watch {
    /* Whether the prefix cache may have outlived the weights. */
    bool cache_is_old, salt_changed, warned_of_cache;
    uint64_t requests_on_version, salt, earlier_salt; /* hashes; 0 for none */

    /* The age at which most clients have left, by a running vote. */
    uint64_t leaving_age_ns, first_left_ns;
    uint32_t leavers;
    uint64_t steady_age_ns; /* the last that was warned of */

    struct timer queue_timer;
};

void watch_init(struct daemon *daemon);
void watch_free(struct watch *watch);

void watch_weights_changed(struct watch *watch, bool flushed);
void watch_flushed(struct watch *watch);

/* A request of a generation route has been submitted; or its client has left before its end. */
void watch_arrival(struct request *request);
void watch_departure(const struct request *request);
