/* Turns stored records into one of the output formats, a piece at a time and in bounded memory. */
#pragma once

#include "trace/export/query.h"
#include "trace/store/reader.h"
#include "trace/transcode.h"

/* The name of each format, and NULL past the last. */
const char *dump_format_name(int format);
const char *dump_content_type(int format);

struct dump;

/* The reader and the query are borrowed until dump_free(). */
struct dump *dump_new(struct reader *reader, const struct dump_query *query);
void dump_free(struct dump *dump);

enum dump_progress { DUMP_MORE, DUMP_DONE, DUMP_FAILED };

/* Does a bounded amount of work, and appends the next piece, which may be empty, to `out`. It blocks. */
enum dump_progress dump_next(struct dump *dump, struct buf *out, struct error *error);
