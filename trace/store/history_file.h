/* history.msgpack in the state folder: a log of updates, rewritten when most of it is out of date. All of it blocks. */
#pragma once

#include "trace/store/history_codec.h"

struct history_file {
    char *path;
    uint32_t capacity;
    uint64_t bytes, compact_bytes; /* its size now, and after the last rewrite */
};

/* Fails for a file that cannot be read, or is of a newer format. */
bool history_file_open(struct history_file *file, const char *state_dir, struct history *history, struct error *error);
void history_file_free(struct history_file *file);

/* `updates` is the output of history_encode(). */
bool history_file_append(struct history_file *file, struct str updates, struct error *error);
