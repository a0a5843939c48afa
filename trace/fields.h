/* Reads the fields of a record. A field that is missing or of another type reads as absent. */
#pragma once

#include "trace/record.h"

#include <math.h>

/* A record that has been read back. */
struct record {
    struct str bytes;      /* as stored */
    msgpack_object fields; /* a map */
};

/* The record's record_kind, or -1 for a kind that a later release added. */
int record_kind_of(const struct record *record);

static inline struct str field_str(const msgpack_object *map, const char *key)
{
    return unpack_str(unpack_get(map, key));
}

static inline double field_number(const msgpack_object *map, const char *key)
{
    return unpack_number(unpack_get(map, key));
}

/* Gives Unix seconds, or NaN if the field is no time or its nanoseconds would not fit in 63 bits. */
static inline double field_time(const msgpack_object *map, const char *key)
{
    double time = field_number(map, key);
    return time >= 0 && time < 9e9 ? time : NAN;
}

bool field_is_true(const msgpack_object *map, const char *key);

/* The result is empty if the field is no array. */
msgpack_object_array field_array(const msgpack_object *map, const char *key);
bool texts_include(msgpack_object_array texts, const char *text);
