/* Dynamo's frontend, through which every generation goes. Its metrics say what the workers do not. */
#pragma once

#include "engines/fleet.h"

struct frontend {
    struct fleet *fleet;
    struct http_origin *origin;
    char *url;
    struct buf metrics; /* These are the series about its models, as last read. */
    char *problem;      /* This says why it cannot be reached, or is NULL. */
    bool asked;         /* At least one poll has ended. */
    uint32_t misses;
    uint64_t heard_ns; /* This is when it last answered. */
    struct admin_call call;
    struct timer timer;
    void (*changed)(void *arg), *arg;
};

/* Counts are 0 where it does not say. They are those of one worker, whichever registered. */
struct frontend_model {
    bool served;
    uint32_t context_tokens, slots;
    uint64_t kv_tokens;
};

/* `changed` is called after the first poll, and after each that found something new. */
void frontend_start(struct frontend *frontend, struct fleet *fleet, void (*changed)(void *arg), void *arg);
void frontend_stop(struct frontend *frontend);

struct frontend_model frontend_model(struct str metrics, const char *model);
