/* What an output format provides. A new one is a file in this folder and an entry in the table of dump.c. */
#pragma once

#include "trace/export/dump.h"

/* `state` is what `begin` returned. */
struct dump_writer {
    const char *name, *content_type;
    void *(*begin)(const struct dump_query *query, struct buf *out); /* may be NULL */
    void (*add)(void *state, const struct record *record, struct buf *out);
    void (*end)(void *state, struct buf *out); /* may be NULL */
    void (*free)(void *state);                 /* may be NULL */
};

extern const struct dump_writer dump_jsonl, dump_csv, dump_msgpack, dump_perfetto, dump_html;
