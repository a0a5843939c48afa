#include "protocol/sse.h"

size_t sse_frame_length(struct str text, size_t searched)
{
    for (size_t at = searched; at < text.len; at++) {
        const char *newline = memchr(text.ptr + at, '\n', text.len - at);
        if (!newline)
            break;
        at = (size_t)(newline - text.ptr);
        if ((at >= 1 && newline[-1] == '\n') || (at >= 2 && newline[-1] == '\r' && newline[-2] == '\n'))
            return at + 1;
    }
    return 0;
}

struct str sse_data(struct str frame)
{
    for (struct str line; str_next(&frame, '\n', &line);)
        if (str_skip(&line, "data:"))
            return str_trim(line);
    return STR_NONE;
}

void sse_open_event(struct buf *out, const char *type)
{
    buf_printf(out, "event: %s\ndata: {\"type\":\"%s\"", type, type);
}

void sse_close_event(struct buf *out)
{
    buf_add_text(out, "}\n\n");
}
