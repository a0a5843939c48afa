/* What a client of the Responses API or the Messages API is sent when tailgate ends its request for an abort. */
#pragma once

#include "protocol/abort_reply.h"

/* Writes the whole reply, or the events that end a stream. They first open the stream, unless it has `begun`. */
void agent_abort_write(const struct aborted_call *call, bool begun, uint64_t output_tokens, struct buf *out);
