/* Dynamo's list of workers (GET /v1/rl/workers, protocol 1), read without I/O. Nothing in it is trusted. */
#pragma once

#include "engines/discovery.h"
#include "engines/engine_url.h"

#define DYNAMO_LIST_PATH "/v1/rl/workers"
#define DYNAMO_ROUTES (1U << ROUTE_COMPLETIONS | 1U << ROUTE_CHAT)
#define DYNAMO_MAX_REPLY_BYTES (16 * MIB)

/* Workers are of these kinds, which no URL can name. */
extern const struct engine_kind kind_dynamo, kind_dynamo_vllm;
extern const struct generation_api generation_dynamo;

struct listed_worker {
    uint64_t id;
    char *problem; /* If this says why it cannot be used, the rest may be unset. */
    bool unprobed; /* That problem is Dynamo's own `error`, and may pass. */
    char *url;     /* This is the origin of its admin routes. */
    char *model;
    const struct engine_kind *kind;
    uint32_t world_size; /* This is 0 if it does not say. */
};

struct worker_list {
    VEC(struct listed_worker) workers;
    const char *model; /* This is the model that they serve, or NULL if none says. */
    uint64_t digest;   /* This is a hash of the workers that does not depend on their order. */
};

/* Parses TAILGATE_DYNAMO_URL, whose query holds options for every worker. */
bool dynamo_url_parse(const char *text, struct engine_url *url, struct error *error);

/* `engines` is TAILGATE_ENGINES, or NULL. */
bool dynamo_options_check(const struct dynamo_options *options, const char *engines, struct error *error);

/* Gives TAILGATE_DYNAMO_FRONTEND, or else the port before that of discovery. Both settings have been checked. */
struct http_url dynamo_frontend_url(const struct dynamo_options *options);

/* A URL that a worker advertises must be a bare origin, on discovery's host or on one of `allowed_hosts`. */
bool dynamo_origin_check(const char *text, const struct engine_url *discovery, const char *allowed_hosts,
                         struct error *error);

/* Workers of another model than the one that `discovery` names are left out. On failure there is nothing to free. */
bool worker_list_read(struct str body, const struct engine_url *discovery, const char *allowed_hosts,
                      struct worker_list *list, struct error *error);
void worker_list_free(struct worker_list *list);
