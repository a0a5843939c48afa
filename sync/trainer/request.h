/* The engines' own admin routes, and what a call to one of them asks for. No I/O. */
#pragma once

#include "base/json/json.h"
#include "net/http_message.h"

enum admin_op {
    OP_ASK_ONE, /* it changes nothing, and any engine would say the same */
    OP_TELL_ALL,
    OP_FLUSH,
    OP_ABORT,
    OP_WORLD_SIZE,

    OP_JOIN, /* from here on, calls take turns, so that every engine sees them in one order */
    OP_LEAVE,
    OP_RESUME,
    OP_WAKE,
    OP_UNLOAD_ADAPTER,
    OP_SETTLE, /* our own: an update has gone quiet */

    OP_PAUSE, /* from here on, they close admission */
    OP_SLEEP,

    OP_START, /* from here on, they are part of an update */
    OP_LOAD,
    OP_FINISH,
    OP_LABEL,
    OP_LOAD_ADAPTER,
};

/* What becomes of the requests that came before the call. */
enum quiesce { QUIESCE_DRAIN, QUIESCE_ABORT, QUIESCE_KEEP };

/* What a sleep gives up, and a wake takes back. */
enum { SLEEP_WEIGHTS = 1, SLEEP_CACHE = 2, SLEEP_GRAPHS = 4, SLEEP_SCHEDULING = 8, SLEEP_ALL = 15 };

enum admin_trait {
    TRAIT_GET = 1,
    TRAIT_POST = 2,
    TRAIT_COLLECTIVE = 4,      /* it concerns the group, if the trainer has formed one */
    TRAIT_BUCKET = 8,          /* it may carry only some of the tensors */
    TRAIT_DRAFT = 16,          /* it updates the draft model alone */
    TRAIT_FLUSHES = 32,        /* the prefix cache */
    TRAIT_DROPS_WEIGHTS = 64,  /* a sleep after which they are gone */
    TRAIT_OWN_RANKS = 128,     /* its workers do not add their data-parallel index to the rank offset */
    TRAIT_SGLANG_ABORTS = 256, /* SGLang aborts every request on this call, and vLLM does not. */
};

/* Its spans borrow from the request. */
struct admin_request {
    enum admin_op op;
    unsigned traits, sleep;
    enum quiesce quiesce;
    struct str json;
    struct str rank_offset; /* of a join; absent if it has none */
    int64_t first_rank, workers;
    char *version, *adapter; /* either may be NULL */
};

struct admin_route {
    const char *path;
    enum admin_op op;
    unsigned traits;
    enum quiesce quiesce;
    bool (*read)(const struct http_message *request, struct admin_request *order, struct error *error);
};

/* NULL if there is none. */
const struct admin_route *admin_route_find(struct str path);

/* The order is for admin_order_free(), even on failure. */
bool admin_request_read(const struct admin_route *route, const struct http_message *request,
                        struct admin_request *order, struct error *error);
void admin_request_free(struct admin_request *order);

/* The last value of a parameter of the query, still encoded; absent if there is none. */
struct str query_get(const struct http_message *request, const char *name);
