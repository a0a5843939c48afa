/* The simulated engines, here called nodes, and the calls that reach them. */
#pragma once

#include "tests/faults/world.h"

/* One call from the daemon. It stays in memory until the run ends. */
struct http_call {
    struct link link, origin_link;
    struct http_origin *origin;
    const struct http_call_handler *handler; /* NULL once the daemon has closed the connection */
    void *arg;
    struct timer deadline;
    uint64_t reused_ns;
    struct http_message reply; /* as far as it has been delivered */
    struct buf in_transit;
    int status;
    bool streamed, whole, delivery_due;

    struct node *node;
    uint32_t process; /* that it is connected to; 0 before that */
    struct buf target, body;
    struct str json;
    char name[48]; /* its path, or the method of a /collective_rpc */
    char id[64];   /* by which it can be aborted */
    enum call_fault fault;

    struct link node_link;
    const struct node_route *route;
    uint64_t ready_ns; /* of work that has begun */
    uint32_t position, tokens_left, made;
    struct buf tokens;
};

/* Ranks that have met at one port. Rank 0 is the trainer. */
struct collective {
    uint32_t world_size;
    uint64_t ranks;
    bool aborted, abort_is_heard;
    uint32_t sent;               /* broadcasts that the trainer has begun */
    uint32_t awaited[MAX_NODES]; /* and those that each member has; UINT32_MAX if it is none */
    int weights;                 /* of the last */
    size_t bucket;
};

struct node {
    size_t index;
    char url[32];
    enum dialect dialect;
    uint32_t ranks, gpus_per_rank, slots;
    struct node *twin; /* the other data-parallel rank of a mixture of experts, which steps with it */
    bool spare;        /* it is not in the fleet at first */

    bool up, update_open;
    uint32_t process;   /* counts its starts */
    uint64_t loaded_ns; /* This is when it last began to take weights. */
    uint64_t died_ns, frozen_until_ns;
    uint64_t unwatched_ns; /* when the daemon last lost a connection without suspecting anything */

    int parts[BUCKETS]; /* the weights that it holds */
    int cached;         /* those that filled its prefix cache */
    char label[16];
    enum { RUNS, FINISHES, FREEZES } pause;
    struct collective *group;

    struct list work;    /* calls that its core takes one at a time, in order */
    struct list pausing; /* calls that end when it is quiet */
    struct list generations;
    struct timer step;
};

struct node_route {
    const char *name;
    bool (*serve)(struct node *node, struct http_call *call); /* false while it blocks */
    unsigned dialects;
    enum { AT_ONCE, IN_TURN, LOADS } manner;
};

extern struct node nodes[MAX_NODES];
extern size_t node_count;

/* wire.c */
void wire_send(struct http_call *call, int status, struct str data, bool last);
void wire_reply(struct http_call *call, int status, const char *format, ...) PRINTF_LIKE(3, 4);
void wire_close_all(struct node *node);
void wire_reset(void);

/* node.c */
void nodes_create(void);
void nodes_poke(void *unused);
void node_receive(struct http_call *call);
void node_restart(void *arg);
bool node_is_stuck(const struct node *node);

/* What its next token would show. */
int node_weights(const struct node *node);

/* node_routes.c. NULL for a route that it lacks. */
const struct node_route *node_route_of(const struct http_call *call);

/* node_tokens.c */
bool node_generate(struct node *node, struct http_call *call);
bool node_abort(struct node *node, struct http_call *call);
void node_step(void *arg);

/* trainer.c. NULL for a port that it has not named. */
struct collective *trainer_group_at(uint32_t port);

/* faults.c */
enum call_fault faults_for_call(const struct http_call *call);
const char *call_fault_name(enum call_fault fault);
