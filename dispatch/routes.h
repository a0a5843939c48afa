/* The daemon's routes. Each but generate_route() is called once its request is whole. `arg` is the daemon. */
#pragma once

#include "dispatch/request.h"

/* The server's route function. */
void routes_dispatch(void *arg, struct http_exchange *exchange);

void generate_route(struct daemon *daemon, struct http_exchange *exchange, enum route route);
void waves_route(void *arg, struct http_exchange *exchange);
void sync_route(void *arg, struct http_exchange *exchange);
void status_route(void *arg, struct http_exchange *exchange);
void models_route(void *arg, struct http_exchange *exchange);
void metrics_route(void *arg, struct http_exchange *exchange);
void traces_route(void *arg, struct http_exchange *exchange);
void report_route(void *arg, struct http_exchange *exchange);
void steps_route(void *arg, struct http_exchange *exchange);
void profile_route(void *arg, struct http_exchange *exchange);

/* The names in `hints` are for free(), even on failure. */
bool hints_from_headers(const struct http_message *message, struct hints *hints, struct error *error);

/* Tells the callers of a profile that it will not finish, and frees what the route holds. */
void profile_route_abandon(struct daemon *daemon);

/* Tells the callers of a running sync that it will not finish. */
void sync_route_abandon(struct daemon *daemon);

/* Says in words what the running requests, or else the queue, are waiting for. */
void status_explain(const struct daemon *daemon, struct buf *out);
