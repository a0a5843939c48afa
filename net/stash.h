/*
 * Bytes that have to be kept whatever the memory budget says. They stay in memory while that is plentiful, and
 * otherwise go to one unnamed file. If the file cannot take them they stay in memory after all, so nothing is ever
 * lost.
 */
#pragma once

#include "base/buf.h"
#include "base/vec.h"

/* A queue of bytes. All zeros is an empty one. */
struct stash {
    VEC(struct stash_block) blocks;
    size_t first; /* The blocks before this one have been dropped. */
    uint64_t len;
};

void stash_add(struct stash *stash, struct str data);

/* Appends all of `from`, and leaves it empty. Only a short one is copied. */
void stash_move(struct stash *stash, struct stash *from);

/* Copies up to `most` bytes from the front, and returns their number. */
size_t stash_peek(const struct stash *stash, char *into, size_t most);
void stash_drop(struct stash *stash, uint64_t count);
void stash_free(struct stash *stash);
