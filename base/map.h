/* A hash table from 64-bit keys to pointers that are not NULL. All zeros is an empty one. It owns no value. */
#pragma once

#include "base/util.h"

struct map_slot {
    uint64_t key;
    void *value;
};

struct map {
    struct map_slot *slots;
    size_t count, capacity;
};

void map_free(struct map *map);
void map_free_with_values(struct map *map); /* It calls free() on each. */
void *map_get(const struct map *map, uint64_t key);
void map_put(struct map *map, uint64_t key, void *value);
void map_remove(struct map *map, uint64_t key);

/* The next value at or after *cursor, which starts at 0; NULL at the end. The map must not change meanwhile. */
void *map_next(const struct map *map, size_t *cursor);
