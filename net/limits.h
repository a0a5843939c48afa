/*
 * The process's descriptors and memory, and who may use them up. Bulk work, which is generation, leaves a reserve of
 * each, so that admin calls still get through in both directions. All of this belongs to the loop's thread.
 */
#pragma once

#include "base/str.h"

/* All zeros sets no limit. */
struct limits {
    uint64_t max_memory;
    uint64_t max_spill;       /* With 0 here, the spill file may take half of the room that its disk has. */
    const char *spill_folder; /* Nothing is spilled if this is NULL. */
    uint64_t read_timeout_ns, idle_timeout_ns;
    bool (*is_bulk)(struct str path);
};

/*
 * Any module may read this, and those that take memory or sockets update it. Memory is of two kinds. Generation
 * requests must stay in memory, so they wait outside while there is no room. Buffers hold what cannot be turned away,
 * such as an engine's reply, so they go to disk once half of the budget is in use.
 */
extern struct usage {
    struct limits limits;
    uint64_t request_bytes, buffer_bytes;
    uint64_t spilled_bytes;
    uint64_t unread_bytes;     /* Clients have yet to take so much of their replies, from memory or from disk. */
    const char *spill_problem; /* This says why the last try to spill failed, and is NULL if it did not. */
    size_t waiting_requests;   /* These wait for memory. */
    size_t sockets;
    size_t most_bulk_sockets; /* This counts those to clients and those to engines. */
    size_t most_clients;      /* This is lower, so that clients leave sockets with which to call engines. */
} usage;

/* A `max_memory` of 0 becomes half of what the machine, the cgroup or the address space allows. */
void limits_set(const struct limits *limits);

static inline uint64_t memory_in_use(void)
{
    return usage.request_bytes + usage.buffer_bytes;
}

/* Whether a buffer of this size may stay in memory. */
static inline bool memory_is_plentiful(uint64_t wanted)
{
    return !usage.limits.max_memory || memory_in_use() + wanted <= usage.limits.max_memory / 2;
}

/* True while buffers alone exceed the budget, because the disk does not take them. */
static inline bool memory_is_exhausted(void)
{
    return usage.spill_problem && usage.buffer_bytes > usage.limits.max_memory;
}

/* True while that is so, and clients could relieve it by reading their replies. */
static inline bool memory_awaits_readers(void)
{
    return memory_is_exhausted() && usage.unread_bytes > usage.limits.max_memory / 4;
}

/* Whether requests may take so much more. Half of the budget is theirs, even if buffers have overrun the other. */
static inline bool memory_is_left(uint64_t wanted)
{
    uint64_t most = usage.limits.max_memory;
    return !most || memory_in_use() + wanted <= most ||
           (usage.request_bytes + wanted <= most / 2 && !memory_awaits_readers());
}

enum arrival { ARRIVAL_NOT_YET, ARRIVAL_BULK, ARRIVAL_OTHER };

/* Looks at the request that is waiting on a socket, and leaves it there. */
enum arrival peek_arrival(int fd);
