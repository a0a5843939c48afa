/* The simulated engines, here called nodes. node.c, node_routes.c and node_tokens.c make one together. */
#pragma once

#include "tests/faults/world.h"

struct http_call;

/* A sleep gives these up, and a wake takes them back. */
enum { WEIGHTS_ASLEEP = 1, CACHE_ASLEEP = 2 };

struct node {
    size_t index;
    char url[32];
    enum dialect dialect;
    uint32_t ranks, gpus_per_rank, slots;
    struct node *twin; /* This is the other data-parallel rank of a mixture of experts, which steps with it. */
    bool spare;        /* It is not in the fleet at first. */

    bool up, update_open;
    bool missed_wake;   /* A fault has hit a call to wake it, which nobody may know of. */
    uint32_t process;   /* This counts its starts. */
    uint64_t loaded_ns; /* This is when it last began to take weights. */
    uint64_t died_ns, frozen_until_ns;
    uint64_t unwatched_ns; /* This is when the daemon last lost a connection to it without suspecting anything. */

    int parts[BUCKETS]; /* These are the weights that it holds. */
    int cached;         /* These weights filled its prefix cache. */
    char label[16];
    enum { RUNS, FINISHES, FREEZES } pause;
    unsigned asleep;
    struct collective *group;

    struct list work;    /* Its core takes these calls one at a time, in order. */
    struct list pausing; /* These calls end when it is quiet. */
    struct list generations;
    struct timer step;
};

struct node_route {
    const char *name;
    bool (*serve)(struct node *node, struct http_call *call); /* It returns false while it blocks. */
    unsigned dialects;
    enum { AT_ONCE, IN_TURN, LOADS } manner;
};

extern struct node nodes[MAX_NODES];
extern size_t node_count;

void nodes_create(void);

/* Picks any node but the spare one. */
struct node *nodes_pick(void);

/* Lets every node get on with whatever it can. */
void nodes_poke(void *unused);

void node_receive(struct http_call *call);
void node_restart(void *arg);
bool node_is_stuck(const struct node *node);

/* Returns the weights that its next token would show. */
int node_weights(const struct node *node);

/* Returns NULL for a route that the call's node lacks. */
const struct node_route *node_route_of(const struct http_call *call);
bool node_resume(struct node *node, struct http_call *call);

bool node_generate(struct node *node, struct http_call *call);
bool node_abort(struct node *node, struct http_call *call);
void node_abort_all(struct node *node);
void node_step(void *arg);
