/* Sends one wave of a replay: all its first turns at once, and each later turn when the one before it has ended. */
#pragma once

#include "cli/replay/request.h"
#include "net/http_client.h"

struct replay_client {
    struct event_base *base;
    struct http_origin *origin;
    const char *url, *token;
    uint64_t tool_ns;
};

struct replay_result {
    double seconds;
    uint64_t requests, output_tokens;
    uint64_t differing; /* So many requests ended at another length than the recorded one. */
};

/* Runs the loop until the wave has ended, or a request has failed. The wave begins at turn `first`. */
bool replay_wave(const struct replay_client *client, const struct replay_work *work, size_t first, const char *name,
                 struct replay_result *result, struct error *error);
