/*
 * What a file of routes is made of. A route of tailgate's own goes in own/, and one that trainers expect of an engine
 * or of a router goes in borrowed/. Each file ends with a table of its routes, which router.c lists.
 */
#pragma once

#include "dispatch/routes/pool_choice.h"

/* A table ends with an entry of zeros. */
struct route_entry {
    const char *method, *path;
    void (*serve)(struct daemon *daemon, struct http_exchange *exchange); /* It is called once the request is whole. */
    bool is_prefix;
    enum pool_scope scope; /* It says which pool `serve` is given. */
};

bool route_is_msgpack(const struct http_message *request);

/* Adds the request's body to `text`, as JSON even if its Content-Type says msgpack. It is not checked. */
bool route_read_json(const struct http_message *request, struct buf *text, struct error *error);

/* Does the same for an object with no other members than `fields`, which NULL ends. Returns absent on failure. */
struct str route_read_object(const struct http_message *request, const char *const *fields, struct buf *text,
                             struct error *error);

/* Adds the member `error` to a reply that says more than that the server failed. */
void route_put_error(struct buf *json, const char *code, const char *message);

/* Adds an engine that a caller has named, if its host is allowed. Returns NULL if it has answered. */
struct engine *route_add_engine(struct pools *pools, struct http_exchange *exchange, const char *entry);
