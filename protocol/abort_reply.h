/* What an engine would answer to a call that it aborted before its first token. */
#pragma once

#include "protocol/body.h"

struct aborted_call {
    const struct body *body;
    const char *id, *version;
    struct str prompt;    /* This is the one that it was given, if its request was split. */
    bool is_sglangs_chat; /* That has its own names for the ids. */
    bool split;
    uint32_t sequences;
    int64_t prompt_tokens, created;
};

/*
 * Writes the JSON of the whole reply, as frame 0, or of one frame of a stream. SGLang's own route has a frame for each
 * sequence. Returns false past the last frame.
 */
bool abort_reply_write(const struct aborted_call *call, uint32_t frame, struct buf *out);
