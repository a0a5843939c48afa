/* msgpack for stored records: writing maps of named fields, and reading them back. */
#pragma once

#include "base/buf.h"

#include <msgpack.h>

/*
 * The version of every stored trace record. A field may be added without changing it, since readers pass over names
 * that they do not know. Changing what a field means needs a new version and a migration.
 */
#define TRACE_FORMAT 1

/* Fails, naming `what`, if the `format` of stored data is newer than `known`. */
bool store_check_format(const char *what, double format, int known, struct error *error);

/* The callback of a msgpack_packer whose data is a struct buf. */
int pack_append(void *out, const char *bytes, size_t count);

/* A map or array that is being written. Its size is filled in as members are added: at most 65,535. */
struct pack {
    struct buf *out;
    size_t start;
    uint16_t count;
};

struct pack pack_map(struct buf *out);

/* `key` is absent inside an array. Finish a nested container before adding to its parent again. */
struct pack pack_inner_map(struct pack *parent, struct str key);
struct pack pack_inner_array(struct pack *parent, struct str key);

/* NULL text and NaN are written as nil. */
void pack_text(struct pack *pack, struct str key, const char *text);
void pack_count(struct pack *pack, struct str key, uint64_t count);
void pack_integer(struct pack *pack, struct str key, int64_t integer);
void pack_real(struct pack *pack, struct str key, double real);
void pack_bool(struct pack *pack, struct str key, bool value);

/* A measurement that is a whole number, or nil for NaN. */
void pack_rounded(struct pack *pack, struct str key, double real);

enum unpack_result { UNPACK_OK, UNPACK_SHORT, UNPACK_BAD };

/*
 * Decodes the value at the front of *bytes into `zone`, and moves past it. Strings point into *bytes. A value that
 * claims more members than there are bytes is UNPACK_SHORT, and allocates nothing.
 */
enum unpack_result unpack_next(struct str *bytes, msgpack_zone *zone, msgpack_object *value);

/* NULL if `map` is NULL, is no map or lacks the key. */
const msgpack_object *unpack_get(const msgpack_object *map, const char *key);

/* For NULL, or a value of another type, the string is absent and the number is NaN. */
struct str unpack_str(const msgpack_object *value);
double unpack_number(const msgpack_object *value);
