/* What a sync asks for, and what that comes to for one engine. sync/managed/request.c reads it from a request. */
#pragma once

#include "base/buf.h"

enum sync_method { METHOD_DISK, METHOD_NCCL, METHOD_NIXL };
enum sync_mode { MODE_DRAIN, MODE_ROLLING, MODE_CARRY, MODE_KEEP };

/* The calls of a transfer in which all engines take part at once. */
enum collective_call {
    COLLECTIVE_JOIN,
    COLLECTIVE_START,
    COLLECTIVE_BUCKET,
    COLLECTIVE_FINISH,
    COLLECTIVE_LEAVE,
    COLLECTIVE_CALLS
};

/* The tensors of one update call. */
struct bucket {
    struct buf names, dtypes, shapes; /* JSON arrays */
    uint64_t bytes;
};

/* Where the engines of one kind meet the sender. */
struct rendezvous {
    char *kind, *name;
    char *master_address, *unique_id; /* either may be NULL */
    uint32_t master_port;
};

struct sync_request {
    struct buf text; /* the JSON that the spans below lie in */
    char *version, *path;
    enum sync_method method;
    enum sync_mode mode;
    char *wait_for, *publish; /* names of marker files */

    char *topology, *transfer_id;
    struct str from_disk; /* true, or an array of URLs */
    struct buf groups;    /* struct rendezvous */
    struct buf buckets;   /* struct bucket */
    uint64_t buffer_bytes;
    uint32_t world_size;
    bool more_buckets, packed, keep_groups, wants_events;
    bool reports_sent; /* The sender says how many buckets it has finished broadcasting. */

    bool has_extension, counts_sender;
    struct str extension[COLLECTIVE_CALLS]; /* a method's name, or an object with its arguments; may be absent */
};

/* One engine's part. */
struct sync_task {
    const struct sync_request *request;
    bool freezes;                     /* its requests stay, and wait */
    bool was_in_doubt, was_left_open; /* by an earlier update */
    bool *turned_away;                /* A step sets this if the engine did not act on its call. It may be NULL. */

    const struct rendezvous *group; /* NULL if it reloads from disk */
    int64_t rank_offset;
    uint32_t world_size;
    const struct bucket *bucket; /* being sent; NULL if the order lists no tensors */
    bool is_last_bucket, label_sent;
};
