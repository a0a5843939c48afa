/* Dynamo's frontend, through which every generation goes. Its metrics say what the workers do not. */
#pragma once

#include "engines/fleet.h"

struct frontend {
    struct fleet *fleet;
    struct http_origin *origin;
    char *url;
    struct buf metrics; /* those of its models, as last read */
    char *problem;      /* why it cannot be reached, or NULL */
    bool asked;         /* a poll has ended */
    uint32_t misses;
    uint64_t heard_ns; /* when it last answered */
    struct http_call *call;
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
