/* A copy of a trainer's tensors in host memory, so that it can go on training while they are sent, or sent again. */
#pragma once

#include "sync/sender/session.h"
#include "sync/sender/source.h"

/* All zeros is an empty one. The next snapshot takes the same memory, since fresh pages cost more than the copy. */
struct snapshot {
    char *memory;
    uint64_t capacity;
};

/* Reads the caller's tensors to their end, and turns `source` into one that reads the copy. */
bool snapshot_take(struct snapshot *snapshot, struct source *source, struct session *session, struct error *error);
void snapshot_free(struct snapshot *snapshot);
