/*
 * The process's descriptors and memory, and who may use them up. Bulk work, which is generation, leaves a reserve of
 * each, so that admin calls still get through in both directions. All of this belongs to the loop's thread.
 */
#pragma once

#include "base/str.h"

/* All zeros sets no limit. */
struct limits {
    uint64_t max_memory; /* This covers the requests of bulk work, and replies that their readers have not taken. */
    uint64_t read_timeout_ns, idle_timeout_ns;
    bool (*is_bulk)(struct str path);
};

/* Any module may read this. Those that take memory or sockets update `memory` and `sockets`. */
extern struct usage {
    struct limits limits;
    uint64_t memory;
    size_t sockets;
    size_t most_bulk_sockets; /* This counts those to clients and those to engines. */
    size_t most_clients;      /* This is lower, so that clients leave sockets with which to call engines. */
} usage;

/* A `max_memory` of 0 becomes half of what the machine, or the cgroup, has. */
void limits_set(const struct limits *limits);

/* Lowers *most to the number in one of the kernel's files, if it has one. */
void lower_to_file(const char *path, uint64_t *most);

static inline bool memory_is_left(uint64_t wanted)
{
    return !usage.limits.max_memory || usage.memory + wanted <= usage.limits.max_memory;
}

enum arrival { ARRIVAL_NOT_YET, ARRIVAL_BULK, ARRIVAL_OTHER };

/* Looks at the request that is waiting on a socket, and leaves it there. */
enum arrival peek_arrival(int fd);
