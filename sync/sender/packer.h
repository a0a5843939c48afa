/*
 * Cuts a run of tensors into buckets. No I/O.
 *
 * A bucket holds whole layers while they fit. Only a layer that is larger than a bucket is divided, and a tensor never
 * is: one that is too large has a bucket to itself. Each tensor starts on a multiple of 16 bytes.
 *
 * A packed bucket is one broadcast. Releases of the engines pad differently, or not at all, and agree only where there
 * is nothing to pad. So there, a tensor whose size is zero or no multiple of 16 ends its bucket.
 */
#pragma once

#include "sync/sender/weight.h"

#define PACKER_ALIGNMENT 16

/* Set `limit`, `packed` and perhaps `ahead`, and leave the rest zero. */
struct packer {
    uint64_t limit;
    bool packed;
    const struct weights *ahead; /* all that will be placed. With NULL, a layer is taken to be like the last. */

    size_t placed;
    bool open;
    uint64_t used, layer_key, layer_bytes;
};

/* Where the next tensor lies in its bucket. Sets *opens if that is a new one. */
uint64_t packer_place(struct packer *packer, const struct weight *weight, bool *opens);

/* Whether packing costs at most twice the buckets. Many scalars, as of a quantised model, make it cost more. */
bool packer_packing_pays(const struct weights *weights, uint64_t limit);
