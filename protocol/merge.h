/* Puts the replies to a split request back together, as one engine would have given them. */
#pragma once

#include "base/json/splice.h"
#include "protocol/reply.h"

/* A struct of zeros is ready for use. */
struct merger {
    struct buf id, created; /* Every frame gets those of the first. */
    struct buf usage_frame; /* This is the latest frame that held only usage. */
    uint64_t usage[REPLY_FIELDS];
    bool saw_done;
    struct splice splice;
};

void merger_free(struct merger *merger);

/* `n` is the number of choices for each prompt. Returns false if a reply is not of the shape that its route has. */
bool merge_replies(struct merger *merger, const struct buf *replies, uint32_t count, uint32_t n, struct buf *out);

/* Appends what the client is to see of one frame of choice `index`: maybe nothing. */
void merge_frame(struct merger *merger, uint32_t index, uint32_t n, struct str frame, struct buf *out);

/* Appends the frames that end the whole stream. */
void merge_end(struct merger *merger, struct buf *out);
