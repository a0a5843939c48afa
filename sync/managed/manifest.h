/* The one decoder of tensor metadata. */
#pragma once

#include "base/map.h"
#include "engines/sync_task.h"

/* The tensors of a sync so far. All zeros is an empty one. */
struct manifest {
    struct map shapes; /* It maps the hash of a tensor's name to that of its shape. */
};

/*
 * Adds a bucket to the request: a list of {"name", "dtype", "shape"}, or an object of the lists "names", "dtypes" and
 * "shapes". On failure nothing is added, and the error names the tensor.
 */
bool manifest_add_bucket(struct manifest *manifest, struct sync_request *request, struct str tensors,
                         struct error *error);

/* Fails if a tensor of the bucket had another shape in `earlier`. */
bool manifest_agrees(const struct manifest *earlier, const struct bucket *bucket, struct error *error);

/* Lists, as a JSON array, the dtypes that vLLM can receive unpacked. Of the 8-bit floats, that is its GPU's own. */
struct str manifest_unpacked_dtypes(bool on_rocm);

/* Fails if the bucket has a tensor of a dtype that is not among those. */
bool manifest_fits_unpacked(const struct bucket *bucket, bool on_rocm, struct error *error);

void manifest_free(struct manifest *manifest);
void bucket_free(struct bucket *bucket);
