/* What an engine would answer to a call that it aborted before its first token. */
#pragma once

#include "protocol/body.h"

struct aborted_call {
    const struct body *body;
    const char *id, *version;
    struct str prompt; /* This is the one that it was given, if its request was split. */
    bool split;
    uint32_t sequences;
    int64_t prompt_tokens, created;
};

void abort_reply_write(const struct aborted_call *call, struct buf *out);
