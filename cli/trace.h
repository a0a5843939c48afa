/* What `tailgate trace` lends to other commands. */
#pragma once

#include "trace/export/dump.h"

/* Writes what the query selects to a file, and closes the reader. */
bool dump_to_file(struct reader *reader, const struct dump_query *query, const char *path, struct error *error);
