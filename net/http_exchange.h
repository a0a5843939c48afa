/* Inside the HTTP server: http_server.c reads and answers, and http_intake.c decides who is read, and for how long. */
#pragma once

#include "base/list.h"
#include "net/conn.h"
#include "net/http_reader.h"
#include "net/http_server.h"
#include "net/spool.h"

enum exchange_state {
    READING,   /* A request is arriving. */
    ANSWERING, /* It is whole, and its reply is not; what arrives is kept for later. */
    FLUSHING,  /* The reply is whole, and not all sent. */
    LINGERING, /* Our side is shut. Closing with unread input would reset, and the client could lose the reply. */
};

struct http_server {
    struct event_base *base;
    struct http_server_options options;
    struct list exchanges;
    struct buf head; /* Each reply's head is put together here. */

    struct listener *listener;
    struct overflow *overflow;
    struct list waiting;            /* These exchanges wait for memory. */
    struct http_exchange *oversize; /* Its admin body is arriving in memory, beyond the budget. */
    struct timer sweep, retry;
    uint64_t swept_ns; /* This serves as a coarse clock. */
    uint64_t warned_ns;
};

struct http_exchange {
    struct conn conn;
    struct http_server *server;
    struct link link, waiting_link;
    struct timer later;
    struct http_reader reader;
    struct spool spool; /* This holds an admin call's body while it arrives. */
    struct buf pipelined;
    struct buf stream_head; /* This goes out with the first data. */
    const struct http_handler *handler;
    void *arg;
    uint64_t began_ns, heard_ns; /* These are the request's times, by the coarse clock. */
    uint64_t read_ns;            /* This is when its client last kept up with its reply. */
    uint64_t unread_bytes;       /* This is its part of the process's. */
    enum exchange_state state;
    bool closing, head_only, chunked, stalled, paused;
    bool bulk, waits, answered;
    bool let_in; /* Its request is read, whatever the budget says. */
};

/* These are in http_server.c. */
struct http_exchange *exchange_new(struct http_server *server, int fd);
void exchange_free(struct http_exchange *exchange);

/* Takes what has arrived. It may free the exchange. */
void exchange_read(struct http_exchange *exchange);

/* Answers a request that will not be read to its end. */
void exchange_refuse(struct http_exchange *exchange, int status, const char *code, const char *message);

/* These are in http_intake.c. */
bool intake_start(struct http_server *server, struct endpoint *endpoint, struct error *error);
void intake_stop(struct http_server *server);

/* Ask before a read. True if it must not be made yet: the exchange is then paused until there is memory. */
bool intake_holds_back(struct http_exchange *exchange);

/* These bring the memory budget up to date, after a read and after a write. The first may refuse the request. */
void intake_count_request(struct http_exchange *exchange);
void intake_count_reply(struct http_exchange *exchange);

/* Call this when the exchange's request is over, or the exchange is about to be freed. */
void intake_forget(struct http_exchange *exchange);

/* True while connections are waiting for a descriptor, in which case none is kept alive. */
bool intake_is_crowded(const struct http_server *server);
