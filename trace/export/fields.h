/* What the formats that interpret records share. A field that is missing or of another type reads as absent. */
#pragma once

#include "base/map.h"
#include "trace/pack.h"

#include <math.h>

#define NAME_BYTES_KEPT 200

static inline struct str field_str(const msgpack_object *map, const char *key)
{
    return unpack_str(unpack_get(map, key));
}

static inline double field_number(const msgpack_object *map, const char *key)
{
    return unpack_number(unpack_get(map, key));
}

/* Unix seconds. NaN also for a time whose nanoseconds would not fit in 63 bits. */
static inline double field_time(const msgpack_object *map, const char *key)
{
    double time = field_number(map, key);
    return time >= 0 && time < 9e9 ? time : NAN;
}

bool field_is_true(const msgpack_object *map, const char *key);

/* Empty if it is no array. */
msgpack_object_array field_array(const msgpack_object *map, const char *key);
bool texts_include(msgpack_object_array texts, const char *text);

/* At most `bytes` from the front, without splitting a character. */
struct str name_shorten(struct str name, size_t bytes);

/* Numbers names from 0, in order of first sight. All zeros is an empty table. */
struct names {
    struct map by_hash;
    struct buf list; /* struct name * */
};

struct name {
    uint32_t index;
    struct buf text; /* shortened */
};

void names_free(struct names *names);

/* Once `limit` names are known, all others share one more entry. */
const struct name *names_add(struct names *names, struct str text, size_t limit);

static inline size_t names_count(const struct names *names)
{
    return names->list.len / sizeof(struct name *);
}

static inline struct name *names_at(const struct names *names, size_t index)
{
    return ((struct name **)names->list.ptr)[index];
}
