/* The daemon's routes. Each but generate_route() is called once its request is whole. `arg` is the daemon. */
#pragma once

#include "dispatch/request/request.h"

/* The server's route function. */
void routes_dispatch(void *arg, struct http_exchange *exchange);

void generate_route(struct daemon *daemon, struct http_exchange *exchange, enum route route);
void waves_route(void *arg, struct http_exchange *exchange);
void sync_route(void *arg, struct http_exchange *exchange);
void sync_plan_route(void *arg, struct http_exchange *exchange);
void sync_bucket_route(void *arg, struct http_exchange *exchange);
void sync_abort_route(void *arg, struct http_exchange *exchange);
void sync_teardown_route(void *arg, struct http_exchange *exchange);
void replicas_route(void *arg, struct http_exchange *exchange);
void status_route(void *arg, struct http_exchange *exchange);
void models_route(void *arg, struct http_exchange *exchange);
void metrics_route(void *arg, struct http_exchange *exchange);
void traces_route(void *arg, struct http_exchange *exchange);
void report_route(void *arg, struct http_exchange *exchange);
void steps_route(void *arg, struct http_exchange *exchange);
void profile_route(void *arg, struct http_exchange *exchange);

/* Those that trainers expect of an engine or a router. */
void workers_list_route(void *arg, struct http_exchange *exchange);
void workers_add_route(void *daemon, struct http_exchange *exchange);
void workers_remove_route(void *arg, struct http_exchange *exchange);
void loads_route(void *arg, struct http_exchange *exchange);
void is_stopped_route(void *arg, struct http_exchange *exchange);
void weight_info_route(void *arg, struct http_exchange *exchange);
void finish_session_route(void *daemon, struct http_exchange *exchange);

bool route_is_msgpack(const struct http_message *request);

/* Adds the request's body to `text`, as JSON even if its Content-Type says msgpack. It is not checked. */
bool route_read_json(const struct http_message *request, struct buf *text, struct error *error);

/* The same, for an object with no other members than `fields`, which NULL ends. Absent on failure. */
struct str route_read_object(const struct http_message *request, const char *const *fields, struct buf *text,
                             struct error *error);

/* Adds an engine that a caller has named, if its host is allowed. NULL if it has answered. */
struct engine *replicas_add(struct daemon *daemon, struct http_exchange *exchange, const char *entry);

extern const struct sync_events sync_route_events;
extern const struct updater_events daemon_updater_events;

/* The names in `hints` are for free(), even on failure. */
bool hints_from_headers(const struct http_message *message, struct hints *hints, struct error *error);

/* Tells the callers of a profile that it will not finish, and frees what the route holds. */
void profile_route_abandon(struct daemon *daemon);

/* Tells the callers of a running sync that it will not finish. */
void sync_route_abandon(struct daemon *daemon);

/* Says in words what the running requests, or else the queue, are waiting for. */
void status_explain(const struct daemon *daemon, struct buf *out);
