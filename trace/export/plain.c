/* The two formats that give each record as it is: jsonl and msgpack. */
#include "base/json/write.h"
#include "trace/export/dump.h"

#include <math.h>

/* NOLINTNEXTLINE(misc-no-recursion): msgpack-c refuses nesting deeper than 32. */
void dump_json_value(struct buf *out, const msgpack_object *value)
{
    switch (value->type) {
    case MSGPACK_OBJECT_BOOLEAN:
        buf_add_text(out, value->via.boolean ? "true" : "false");
        return;
    case MSGPACK_OBJECT_POSITIVE_INTEGER:
        buf_add_u64(out, value->via.u64);
        return;
    case MSGPACK_OBJECT_NEGATIVE_INTEGER:
        buf_add_i64(out, value->via.i64);
        return;
    case MSGPACK_OBJECT_STR:
        json_quote(out, unpack_str(value));
        return;
    case MSGPACK_OBJECT_ARRAY:
        buf_add_char(out, '[');
        for (uint32_t i = 0; i < value->via.array.size; i++) {
            buf_add(out, ",", i > 0);
            dump_json_value(out, &value->via.array.ptr[i]);
        }
        buf_add_char(out, ']');
        return;
    case MSGPACK_OBJECT_MAP:
        buf_add_char(out, '{');
        for (uint32_t i = 0; i < value->via.map.size; i++) {
            buf_add(out, ",", i > 0);
            json_quote(out, unpack_str(&value->via.map.ptr[i].key));
            buf_add_char(out, ':');
            dump_json_value(out, &value->via.map.ptr[i].val);
        }
        buf_add_char(out, '}');
        return;
    default:
        if (isfinite(unpack_number(value)))
            buf_add_decimal(out, unpack_number(value));
        else
            buf_add_text(out, "null");
    }
}

static void add_line(void *state, const struct record *record, struct buf *out)
{
    (void)state;
    dump_json_value(out, &record->fields);
    buf_add_char(out, '\n');
}

static void add_bytes(void *state, const struct record *record, struct buf *out)
{
    (void)state;
    buf_add_str(out, record->bytes);
}

const struct dump_writer dump_jsonl = {.name = "jsonl", .content_type = "application/x-ndjson", .add = add_line};
const struct dump_writer dump_msgpack = {
    .name = "msgpack", .content_type = "application/vnd.msgpack", .add = add_bytes};
