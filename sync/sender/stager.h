/*
 * Lays the source out in buckets on the GPU, on a thread of its own.
 *
 *   file or host tensor -> two pinned pieces -> two buckets on the GPU -> NCCL
 *                             device tensor ------^
 *
 * One piece is filled while the other is copied, and one bucket while the other is broadcast. A bucket is never whole
 * in host memory.
 */
#pragma once

#include "base/vec.h"
#include "sync/sender/gpu.h"
#include "sync/sender/source.h"

#define STAGER_SLOTS 2

/* One broadcast. */
struct span {
    void *memory;
    uint64_t bytes;
};

struct staged_bucket {
    VEC(struct span) spans; /* None of them is empty. */
    struct buf manifest;    /* a JSON array */
    uint64_t bytes;
    bool last;
};

struct stager;

/* It owns `source` until it is freed, and writes to the eventfd `wake_fd` whenever its progress changes. */
struct stager *stager_start(const struct gpu *gpu, struct source *source, const struct sender_settings *settings,
                            bool packed, int wake_fd, struct error *error);

/* How many buckets have been staged so far, and whether that is all of them. False if staging has failed. */
bool stager_progress(struct stager *stager, size_t *staged, bool *ended, struct error *error);

/* Gives a bucket that is staged and not yet released. */
const struct staged_bucket *stager_bucket(const struct stager *stager, size_t index);

/* The first `count` buckets have been sent, so their memory can be used again. */
void stager_release(struct stager *stager, size_t count);

/* With `gpu_is_stuck`, leaves the GPU's memory allocated: freeing it would wait for what is stuck. */
void stager_free(struct stager *stager, bool gpu_is_stuck);
