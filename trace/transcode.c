#include "trace/transcode.h"

#include "base/json/json.h"
#include "base/json/write.h"

#include <math.h>
#include <stdlib.h>

#define MAX_DEPTH 32

static void add_real(struct buf *json, double real, bool exact)
{
    if (!isfinite(real))
        buf_add_text(json, !exact ? "null" : isnan(real) ? "NaN" : real > 0 ? "Infinity" : "-Infinity");
    else if (exact)
        buf_printf(json, real == floor(real) && fabs(real) < 1e15 ? "%.1f" : "%.17g", real);
    else
        buf_add_decimal(json, real);
}

static bool add_string(struct buf *json, const msgpack_object *value, bool exact)
{
    struct str text = unpack_str(value);
    json_quote(json, text);
    return !exact || (text.ptr && utf8_valid(text));
}

/* With `exact`, numbers keep every digit, and it fails for a value that JSON cannot say. */
/* NOLINTNEXTLINE(misc-no-recursion): msgpack-c refuses nesting deeper than 32. */
static bool add_json(struct buf *json, const msgpack_object *value, bool exact)
{
    bool sound = true, map = value->type == MSGPACK_OBJECT_MAP;
    if (map || value->type == MSGPACK_OBJECT_ARRAY) {
        buf_add_char(json, map ? '{' : '[');
        for (uint32_t i = 0; sound && i < (map ? value->via.map.size : value->via.array.size); i++) {
            buf_add(json, ",", i > 0);
            sound = !map || add_string(json, &value->via.map.ptr[i].key, exact);
            buf_add(json, ":", map);
            sound = sound && add_json(json, map ? &value->via.map.ptr[i].val : &value->via.array.ptr[i], exact);
        }
        buf_add_char(json, map ? '}' : ']');
    } else if (value->type == MSGPACK_OBJECT_STR) {
        sound = add_string(json, value, exact);
    } else if (value->type == MSGPACK_OBJECT_POSITIVE_INTEGER) {
        buf_add_u64(json, value->via.u64);
    } else if (value->type == MSGPACK_OBJECT_NEGATIVE_INTEGER) {
        buf_add_i64(json, value->via.i64);
    } else if (value->type == MSGPACK_OBJECT_FLOAT32 || value->type == MSGPACK_OBJECT_FLOAT64) {
        add_real(json, value->via.f64, exact);
    } else if (value->type == MSGPACK_OBJECT_BOOLEAN) {
        buf_add_text(json, value->via.boolean ? "true" : "false");
    } else {
        buf_add_text(json, "null");
        sound = !exact || value->type == MSGPACK_OBJECT_NIL;
    }
    return sound;
}

void dump_json_value(struct buf *out, const msgpack_object *value)
{
    add_json(out, value, false);
}

/* The library's tree takes 24 bytes for each value, so containers are walked here, and it is given only what they hold.
 */
struct decoder {
    struct str rest;
    msgpack_zone zone;
    struct buf *json;
    bool unsayable; /* Some value has no form in JSON. */
};

/* Takes a type byte, and the big-endian number of `width` bytes after it. */
static bool take_number(struct str *rest, size_t width, uint64_t *number)
{
    if (rest->len <= width)
        return false;
    for (size_t i = 1; i <= width; i++)
        *number = *number << 8 | (uint8_t)rest->ptr[i];
    *rest = str_slice(*rest, 1 + width, rest->len);
    return true;
}

static enum unpack_result decode_scalar(struct decoder *d, unsigned type)
{
    if (type >= 0xcc && type <= 0xcf) { /* Token ids are most of any large body. */
        uint64_t number = 0;
        bool whole = take_number(&d->rest, 1U << (type - 0xcc), &number);
        buf_add_u64(d->json, number);
        return whole ? UNPACK_OK : UNPACK_SHORT;
    }
    msgpack_object value;
    enum unpack_result result = unpack_next(&d->rest, &d->zone, &value);
    d->unsayable |= result == UNPACK_OK && !add_json(d->json, &value, true);
    return result;
}

/* NOLINTNEXTLINE(misc-no-recursion): `depth` bounds it. */
static enum unpack_result decode(struct decoder *d, unsigned depth)
{
    if (!d->rest.len)
        return UNPACK_SHORT;
    unsigned type = (uint8_t)d->rest.ptr[0];
    bool is_short = type >= 0x80 && type < 0xa0, map = is_short ? type < 0x90 : type >= 0xde;
    if (!is_short && (type < 0xdc || type > 0xdf))
        return decode_scalar(d, type);
    uint64_t count = is_short ? type & 0x0f : 0;
    if (!take_number(&d->rest, is_short ? 0 : type & 1 ? 4 : 2, &count))
        return UNPACK_SHORT;
    enum unpack_result result = depth < MAX_DEPTH ? UNPACK_OK : UNPACK_BAD;
    buf_add_char(d->json, map ? '{' : '[');
    for (uint64_t i = 0; result == UNPACK_OK && i < count << map; i++) {
        buf_add(d->json, map && i % 2 ? ":" : ",", i > 0);
        size_t start = d->json->len;
        result = decode(d, depth + 1);
        d->unsayable |= result == UNPACK_OK && map && i % 2 == 0 && d->json->ptr[start] != '"';
    }
    buf_add_char(d->json, map ? '}' : ']');
    return result;
}

bool msgpack_to_json(struct str bytes, struct buf *json, struct error *error)
{
    struct decoder d = {.rest = bytes, .json = json};
    if (!msgpack_zone_init(&d.zone, MSGPACK_ZONE_CHUNK_SIZE))
        abort();
    enum unpack_result result = decode(&d, 0);
    msgpack_zone_destroy(&d.zone);
    if (result == UNPACK_SHORT)
        return FAIL(error, "invalid msgpack: it ends too soon, at byte offset %zu", bytes.len);
    if (result == UNPACK_BAD)
        return FAIL(error, "invalid msgpack: an unknown type, or nesting deeper than %d levels", MAX_DEPTH);
    if (d.rest.len)
        return FAIL(error, "invalid msgpack: more follows the first value, at byte offset %zu", bytes.len - d.rest.len);
    return !d.unsayable ||
           FAIL(error, "the msgpack body holds binary data, an extension, or a key or string that is not UTF-8 text");
}

static void pack_number(msgpack_packer *packer, struct str number, struct buf *scratch)
{
    struct str digits = number;
    bool negative = str_skip(&digits, "-");
    uint64_t size;
    if (str_to_u64(digits, &size) && (!negative || size <= INT64_MAX)) {
        if (negative)
            msgpack_pack_int64(packer, -(int64_t)size);
        else
            msgpack_pack_uint64(packer, size);
        return;
    }
    scratch->len = 0;
    buf_add_str(scratch, number);
    msgpack_pack_double(packer, strtod(buf_text(scratch), NULL));
}

/* NOLINTNEXTLINE(misc-no-recursion): the scanner refuses nesting deeper than JSON_MAX_DEPTH. */
static void pack_value(msgpack_packer *packer, struct str value, struct buf *scratch)
{
    struct buf *out = packer->data;
    enum json_type type = json_type_of(value);
    if (type >= JSON_ARRAY) { /* the 32-bit forms, whose size can be filled in afterwards */
        size_t start = out->len;
        uint32_t count = 0;
        buf_add(out, type == JSON_OBJECT ? "\xdf\0\0\0" : "\xdd\0\0\0", 5);
        struct str rest = type == JSON_OBJECT ? json_members(value) : json_elements(value), key, item;
        for (; json_next(&rest, type == JSON_OBJECT ? &key : NULL, &item); count++) {
            if (type == JSON_OBJECT)
                pack_value(packer, key, scratch);
            pack_value(packer, item, scratch);
        }
        for (size_t i = 4; i > 0; i--, count >>= 8)
            out->ptr[start + i] = (char)count;
    } else if (type == JSON_STRING) {
        scratch->len = 0;
        json_decode(value, scratch);
        msgpack_pack_str(packer, scratch->len);
        buf_add_str(out, buf_str(scratch));
    } else if (type == JSON_NUMBER) {
        pack_number(packer, value, scratch);
    } else if (type == JSON_BOOL) {
        (json_is_true(value) ? msgpack_pack_true : msgpack_pack_false)(packer);
    } else {
        msgpack_pack_nil(packer);
    }
}

void json_to_msgpack(struct str json, struct buf *bytes)
{
    struct buf scratch = {0};
    pack_value(&(msgpack_packer){bytes, pack_append}, json, &scratch);
    buf_free(&scratch);
}
