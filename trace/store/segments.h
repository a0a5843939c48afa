/*
 * The trace files of a state folder: traces/00000001.msgpack and so on, each a plain run of msgpack records. Each start
 * of the daemon begins a new one, so a torn record is only ever the last of its file. All of this blocks.
 */
#pragma once

#include "base/str.h"
#include "base/vec.h"

struct segment {
    uint64_t number, bytes;
};

struct segments {
    char *folder;
    VEC(struct segment) files; /* oldest first */
    int fd;                    /* the last file, while it is being written; otherwise -1 */
};

/* Lists the files; a missing folder has none. Free the result even on failure. */
bool segments_list(struct segments *segments, const char *state_dir, struct error *error);
void segments_free(struct segments *segments);

/* Gives the path of one file, for free(). */
char *segments_path(const struct segments *segments, size_t index);

/* Writes all of `records` or none, and removes the oldest files to stay within `max_bytes`. */
bool segments_append(struct segments *segments, struct str records, uint64_t max_bytes, struct error *error);
