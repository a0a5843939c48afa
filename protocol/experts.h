/*
 * Routed experts, joined across calls. A reply has a row for each position that the model has read, up to the one
 * before its last token. The rows come in base64: raw from SGLang, as a NumPy .npy file from vLLM, and as the `data` of
 * an object with a `shape` from prime-rl's server. A struct of zeros holds no rows.
 */
#pragma once

#include "base/buf.h"

struct experts {
    struct buf rows;
    size_t row_bytes;
    uint32_t from, until; /* `rows` covers these positions. `until` is 0 if nothing is kept. */
    enum experts_form { EXPERTS_RAW, EXPERTS_NPY, EXPERTS_OBJECT } form;
    struct buf before_count, after_count; /* These hold the first piece's header, around its count of rows. */
};

/* The positions that one call's experts should cover. */
struct experts_range {
    uint32_t asked_from; /* The client asked for this start, which an engine may ignore. */
    uint32_t until;
    uint32_t surplus; /* So many of the last rows belong to tokens that are drawn again. */
};

void experts_free(struct experts *experts);

/* Whether the JSON value holds any experts. */
bool experts_given(struct str value);

/* Adds the rows that are not kept yet. Returns false, and changes nothing, if their form or count is wrong. */
bool experts_keep(struct experts *experts, struct str value, struct experts_range range);

/* Writes all that is kept as one JSON value, in the form that it came in. The last time uses the rows up. */
void experts_write(struct experts *experts, bool for_the_last_time, struct buf *out);
