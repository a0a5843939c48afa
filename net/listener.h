/* Listening sockets: one for each address of a host, all on the same port. */
#pragma once

#include "net/loop.h"
#include "net/url.h"

struct listener;

/* If endpoint->port is 0, it becomes the port that was picked. `accepted` takes over a non-blocking socket. */
struct listener *listener_new(struct event_base *base, struct endpoint *endpoint, bool (*accepted)(void *arg, int fd),
                              void *arg, struct error *error);
void listener_free(struct listener *listener);

/* Accepts again after `accepted` has returned false, which leaves further connections in the backlog. */
void listener_resume(struct listener *listener);
