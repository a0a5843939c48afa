/* Server-sent events: where a frame ends, and what it carries. */
#pragma once

#include "base/buf.h"

#define SSE_DONE_FRAME "data: [DONE]\n\n"
#define SSE_CONTENT_TYPE STR("Content-Type: text/event-stream\r\n")

/*
 * The length of the first whole frame in `text`, with its blank line; 0 if there is none yet.
 * `searched` is how much of `text` an earlier call has already seen without finding one.
 */
size_t sse_frame_length(struct str text, size_t searched);

/* The frame's first `data:` line, without the name. Absent for a comment. */
struct str sse_data(struct str frame);

/* Between these two go the further members of an event's JSON, which begins with its `type`. */
void sse_open_event(struct buf *out, const char *type);
void sse_close_event(struct buf *out);
