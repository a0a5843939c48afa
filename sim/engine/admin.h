/* The routes of a simulated engine, and what the admin routes of the two dialects share. */
#pragma once

#include "sim/engine/engine.h"

/* A route answers with a status, or with one of these. */
#define SIM_NO_ANSWER 0
#define SIM_WHEN_IDLE 1 /* The route is run again, from its start, once no generation is running. */

struct sim_call {
    struct sim_engine *engine;
    struct str query, json, body;
    struct buf out;
};

enum sim_route_trait {
    SIM_POST = 1,        /* It changes something, and takes only that method. */
    SIM_ABORTS = 2,      /* It changes nothing that tokens depend on, so the output so far need not be written out. */
    SIM_TAKES_KEY = 4,   /* SGLang wants its admin key, if it has one. */
    SIM_NEEDS_KEY = 8,   /* SGLang wants its admin key, and refuses the route if it has none. */
    SIM_PLAIN_TEXT = 16, /* Its answer with the status 200 is not JSON. */
};

struct sim_route {
    const char *path;
    int (*answer)(struct sim_call *call);
    unsigned traits;
};

/* The tables of vllm.c and sglang.c. Each ends with an empty row. */
extern const struct sim_route sim_vllm_routes[], sim_sglang_routes[];

/* These two are in routes.c. The second is the idle timer, which runs the calls that waited for generations to end. */
void sim_route_request(void *engine, struct http_exchange *exchange);
void sim_admin_retry(void *arg);

/* Each of these two writes the answer, and returns its status. */
int sim_say(struct sim_call *call, int status, const char *text);
int sim_refuse(struct sim_call *call, int status, const char *message);

int sim_health(struct sim_call *call);

/* Takes the label from the member `key` of the body, if it is there. */
void sim_take_label(struct sim_call *call, const char *key);

/* Returns 200, SIM_NO_ANSWER or `failure_status`, and writes no answer. */
int sim_reload(struct sim_engine *engine, struct str quoted_path, int failure_status);

/* Running generations give up their KV memory, and will compute their context again. */
void sim_retract(struct sim_engine *engine);

/* Returns false if a generation holds KV memory. */
bool sim_flush(struct sim_engine *engine);

/* The parts of an engine that `tags` name. No tags name all. */
unsigned sim_parts_named(struct str tags);
