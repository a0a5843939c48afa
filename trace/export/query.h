/* Which records a dump holds, and in which format. */
#pragma once

#include "base/str.h"

/* All zeros is every record, as jsonl. */
struct dump_query {
    int format;
    unsigned kinds;       /* a bit for each record_kind; 0 for all */
    char *wave, *replica; /* owned */
    double since, until;  /* Unix seconds; 0 for no bound */
};

/* Sets `format`, `kind`, `wave`, `replica`, `since` or `until`. The error for anything else lists the choices. */
bool dump_query_set(struct dump_query *query, struct str name, struct str value, struct error *error);
void dump_query_free(struct dump_query *query);
