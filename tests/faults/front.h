/* Calls to the daemon. */
#pragma once

#include "net/http_server.h"
#include "tests/faults/world.h"

/* It stays in memory until the run ends. */
struct http_exchange {
    struct link link;
    struct http_message request;
    const struct http_handler *handler;
    void *arg;
    bool released; /* The daemon is done with it. */

    void (*heard)(struct http_exchange *exchange); /* Unless NULL, it is told of more of the reply, and of its end. */
    void *owner;
    enum { EXCHANGE_OPEN, EXCHANGE_ANSWERED, EXCHANGE_BROKEN, EXCHANGE_DAEMON_GONE, EXCHANGE_LEFT } state;
    int status;
    struct buf headers, body;
    bool news_due;
};

/* The call is a GET if `body` is NULL, and otherwise a POST. */
struct http_exchange *front_call(const char *path, const char *body, void (*heard)(struct http_exchange *exchange),
                                 void *owner);

/* Returns the JSON of /tailgate/v1/status, which is absent while the daemon is down. */
struct str front_status(void);

struct str front_header(const struct http_exchange *exchange, const char *name);
void front_leave(struct http_exchange *exchange);

/* Ends every call that is open, because the daemon has died. */
void front_sever(void);

size_t front_open_count(void);
void front_reset(void);
