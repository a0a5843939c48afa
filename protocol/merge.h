/* Puts the replies to a split request back together, as one engine would have given them. */
#pragma once

#include "base/json/splice.h"
#include "protocol/reply.h"

/* A struct of zeros is ready for use. */
struct merger {
    struct buf id, created; /* Every frame gets those of the first. */
    struct buf usage_frame; /* This is the latest frame that held only usage. */
    struct buf envelope;    /* This is the first whole reply, without its choice. */
    enum { MERGING_NOTHING_YET, MERGING_CHOICES, MERGING_LIST, MERGING_FAILED } shape;
    uint64_t usage[REPLY_FIELDS];
    bool saw_done;
    struct splice splice;
};

void merger_free(struct merger *merger);

/* Appends the part of the merged reply that comes from the whole reply `index`. `n` counts each prompt's choices. */
void merge_part(struct merger *merger, uint32_t index, uint32_t n, struct str text, struct buf *out);

/*
 * Writes the rest of the merged reply. The parts belong at the offset *parts_at, in order. Returns false if some reply
 * was not of the shape that its route has.
 */
bool merge_envelope(struct merger *merger, struct buf *out, size_t *parts_at);

/* Appends what the client is to see of one frame of choice `index`: maybe nothing. */
void merge_frame(struct merger *merger, uint32_t index, uint32_t n, struct str frame, struct buf *out);

/* Appends the frames that end the whole stream. */
void merge_end(struct merger *merger, struct buf *out);
