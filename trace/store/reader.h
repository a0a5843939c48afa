/* Reads stored records, oldest first, in constant memory. It blocks, so the daemon uses it off the loop. */
#pragma once

#include "trace/fields.h"
#include "trace/store/store.h"

enum read_result { READ_RECORD, READ_END, READ_FAILED };

struct reader {
    enum read_result (*next)(struct reader *reader, struct record *record, struct error *error);
    void (*close)(struct reader *reader);
    uint64_t damaged; /* places where something that is no record was passed over */
};

/* Reads what the store holds at this moment, and no record that is written later. Gives NULL on failure. */
struct reader *reader_open(const struct store_options *options, struct error *error);

/* Reads one file: a segment of a state folder, or a dump in the msgpack format. */
struct reader *reader_open_file(const char *path, struct error *error);

/* The record is valid until the next call. */
static inline enum read_result reader_next(struct reader *reader, struct record *record, struct error *error)
{
    return reader->next(reader, record, error);
}

static inline void reader_close(struct reader *reader)
{
    if (reader)
        reader->close(reader);
}
