/* What an engine would answer to a call that it aborted before its first token. */
#pragma once

#include "dispatch/request/request.h"

void abort_reply_write(const struct sample *sample, struct buf *out);
