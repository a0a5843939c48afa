/* Where traces and length history are kept: Redis if a URL is set, and otherwise files in the state folder. */
#pragma once

#include "net/loop.h"
#include "net/url.h"
#include "predictors/history.h"
#include "trace/record.h"

/* The URL of a Redis server, as TAILGATE_REDIS_URL gives it. All zeros is none. */
struct redis_url {
    bool given;
    struct endpoint endpoint;
    char socket_path[108]; /* used instead of `endpoint`, unless empty */
    char user[128], password[512];
    uint32_t database;
};

bool redis_url_parse(struct str text, struct redis_url *url, struct error *error);

struct store_options {
    const char *state_dir;
    struct redis_url redis;
    const char *run; /* part of every Redis key */
    uint64_t max_file_bytes;
    uint32_t max_redis_records;
    uint64_t buffer_bytes; /* records wait in memory up to this; beyond it they are dropped */
};

struct store_status {
    const char *kind; /* "files" or "redis" */
    uint64_t written, dropped, buffered_bytes;
    const char *problem; /* NULL while all is well */
};

/* The writing side, on the loop. Nothing here blocks once it is open. */
struct store {
    const struct store_ops *ops;
    struct store_status status;
    struct error problem;
    uint64_t dropped_ns;
    struct timer quiet;
};

struct store_ops {
    void (*append)(struct store *store, enum record_kind kind, struct str record);
    void (*flush)(struct store *store, void (*done)(void *arg), void *arg);
    void (*close)(struct store *store);
};

/* Restores `history`, now or once Redis answers, and keeps up with it. Fails only for a store of a newer format. */
struct store *store_open(struct event_base *base, const struct store_options *options, struct history *history,
                         struct error *error);

static inline void store_append(struct store *store, enum record_kind kind, struct str record)
{
    store->ops->append(store, kind, record);
}

/* Calls `done`, later, once what has been appended can be read back, or is known not to be coming soon. */
static inline void store_flush(struct store *store, void (*done)(void *arg), void *arg)
{
    store->ops->flush(store, done, arg);
}

/* Calls every `done` that is due. Flush first, or recent records may be lost. */
static inline void store_close(struct store *store)
{
    if (store)
        store->ops->close(store);
}
