/* The responses that a simulated engine has stored, as a real one does when its store is switched on. */
#pragma once

#include "sim/engine/engine.h"

struct sim_response {
    struct link link;
    char *id;
    struct buf json;
    VEC(uint32_t) tokens; /* A response that goes on from this one begins with them. */
    bool cancelled;
};

/* NULL if the engine has none with this id. */
struct sim_response *sim_response_find(const struct sim_engine *engine, struct str id);

/* Stores the generation as it stands, if it is a response that is to be stored. */
void sim_response_store(const struct sim_generation *generation);

/* Serves the calls about one response. Returns false for any other path. */
bool sim_response_serve(struct sim_engine *engine, struct http_exchange *exchange);

void sim_responses_free(struct sim_engine *engine);
