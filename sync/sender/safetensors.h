/*
 * The safetensors format, over bytes: eight bytes of length, a JSON header of that length, then the tensors' data,
 * with no gaps. No I/O. Errors do not name the file.
 */
#pragma once

#include "sync/sender/weight.h"

#define SAFETENSORS_INDEX "model.safetensors.index.json"
#define SAFETENSORS_SUFFIX ".safetensors"
#define SAFETENSORS_PREFIX_BYTES 8
#define SAFETENSORS_MAX_HEADER_BYTES 100000000

/* `start` is the first bytes of a file of `file_bytes`: at least eight, if it has that many. */
bool safetensors_header_length(struct str start, uint64_t file_bytes, uint64_t *length, struct error *error);

/* Appends the header's tensors, each with its offset in the file, having checked that they cover the file exactly. */
bool safetensors_parse_header(struct str header, uint64_t file_bytes, struct weights *list, struct error *error);

/* Calls `entry` for each tensor of an index, until that fails. `file` is a path inside the index's folder. */
typedef bool safetensors_entry_fn(void *arg, const char *tensor, const char *file, struct error *error);
bool safetensors_parse_index(struct str text, safetensors_entry_fn *entry, void *arg, struct error *error);

/* Adds a header's member for `weight`, whose data begins `at` bytes into the data. */
void safetensors_put_entry(const struct weight *weight, uint64_t at, struct buf *header);
