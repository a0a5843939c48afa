/*
 * Routed experts, joined across calls. They come in base64, a row for each position: raw from SGLang, and as a NumPy
 * .npy file from vLLM. All zeros is none.
 */
#pragma once

#include "base/buf.h"

struct experts {
    struct buf rows;
    uint64_t row_count; /* known only for .npy */
};

void experts_free(struct experts *experts);

/* `value` is the JSON string. False, with nothing changed, if it cannot be read. */
bool experts_keep(struct experts *experts, struct str value);

/* Writes a JSON string of the rows that were kept, followed by those of `value`. */
void experts_join(const struct experts *experts, struct str value, struct buf *out);
