/*
 * Decodes a chunked body, strictly as RFC 9112 frames it. Where two readers can disagree on the end of a body, a
 * request can be smuggled past one of them, and http-parser, as distributions build it, lets any bytes stand for a
 * line's end.
 */
#pragma once

#include "base/str.h"

/* All zeros is the start of a body. */
struct http_chunks {
    enum chunk_place {
        CHUNK_SIZE_START,
        CHUNK_SIZE,
        CHUNK_AFTER_SIZE,
        CHUNK_EXTENSION,
        CHUNK_DATA,
        CHUNK_AFTER_DATA,
        CHUNK_TRAILER_START,
        CHUNK_TRAILER_NAME,
        CHUNK_TRAILER_VALUE,
        CHUNK_END,
    } place;
    bool owes_lf;           /* The next byte must be the LF of a line's end. */
    uint32_t framing_bytes; /* So many have come since the last data. */
    uint64_t left;          /* So much of this chunk's data has yet to come. */
};

/*
 * Consumes *input up to the end of the next run of data, which *data then points into, or up to the end of the body.
 * Extensions and trailers are dropped. Returns what is wrong with the framing, or NULL.
 */
const char *http_chunks_next(struct http_chunks *chunks, struct str *input, struct str *data);

static inline bool http_chunks_ended(const struct http_chunks *chunks)
{
    return chunks->place == CHUNK_END && !chunks->owes_lf;
}
