/* Keeps a sample's joiner within the memory budget, by setting its long buffers aside while they are not needed. */
#pragma once

#include "net/spool.h"
#include "protocol/join.h"

struct held_buffer {
    size_t index; /* It is the joiner's buffer of this number. */
    struct spool spool;
};

/* A struct of zeros holds nothing. */
struct held {
    VEC(struct held_buffer) buffers;
    uint64_t charge; /* This covers the joiner itself, and the buffers that are not listed. */
};

/* Counts the joiner, which may be NULL. Its first `spare` buffers may be set aside. */
void held_settle(struct held *held, struct joiner *joiner, size_t spare);

/* Makes the joiner's first `needed` buffers whole again. */
void held_restore(struct held *held, struct joiner *joiner, size_t needed);
void held_free(struct held *held);
