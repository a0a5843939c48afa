/* The daemon's calls to the engines. */
#pragma once

#include "net/http_client.h"
#include "tests/faults/clients.h"
#include "tests/faults/node.h"

/* It stays in memory until the run ends, unless it is a probe that went well. */
struct http_call {
    struct link link, origin_link;
    struct http_origin *origin;
    const struct http_call_handler *handler; /* This is NULL once the daemon has closed the connection. */
    void *arg;
    struct timer deadline;
    uint64_t reused_ns;
    bool retry_stale, retried;
    struct http_message reply; /* It has what has been delivered so far. */
    struct buf in_transit;
    int status;
    bool streamed, whole, delivery_due;

    struct node *node;
    uint32_t process; /* It is connected to this start of the node, or to none if this is 0. */
    struct buf target, body;
    struct str json;
    char name[48]; /* This is its path, or the method of a /collective_rpc. */
    char id[64];   /* An abort names it by this JSON string. */
    enum call_fault fault;

    struct link node_link;
    const struct node_route *route;
    uint64_t ready_ns;        /* Work that has begun is done by then. */
    struct collective *group; /* It waits in this collective. */

    uint32_t prompts, choices_per_prompt, position, tokens_left, made, sent;
    bool listed;                     /* SGLang answers it with a list. */
    uint8_t weights[MAX_TOKENS + 1]; /* These made each of its tokens. */
};

void wire_send(struct http_call *call, int status, struct str data, bool last);
void wire_reply(struct http_call *call, int status, const char *text);

/* Breaks the connections to a node that has died. */
void wire_close_all(struct node *node);

void wire_reset(void);
