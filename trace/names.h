/* Keeps the names of the replicas that a dump meets, in bounded memory. */
#pragma once

#include "base/buf.h"
#include "base/map.h"
#include "base/vec.h"

#define NAME_BYTES_KEPT 200

/* Gives at most `bytes` from the front of `name`, without splitting a character. */
struct str name_shorten(struct str name, size_t bytes);

/* Numbers names from 0, in the order in which they first come. All zeros is an empty table. */
struct names {
    struct map by_hash;
    VEC(struct name *) list;
};

struct name {
    uint32_t index;
    struct buf text; /* shortened */
};

void names_free(struct names *names);

/* `text` is absent for a record that names no replica. Once `limit` names are known, all others share one more. */
const struct name *names_add(struct names *names, struct str text, size_t limit);
