/* The two formats that give each record as it is: jsonl and msgpack. */
#include "trace/export/writer.h"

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
