/* Turns the bytes of a socket into HTTP messages. The only user of http-parser, which never sees a chunked body. */
#pragma once

#include "net/http_chunks.h"
#include "net/http_message.h"

#include <sys/types.h>

#define HTTP_READ_BYTES (64 * KIB) /* So much is read at a time, unless the length of a body is known. */

enum http_progress {
    HTTP_NEED_MORE, /* The input is used up; the body may have grown. */
    HTTP_HEAD_DONE,
    HTTP_MESSAGE_DONE,
    HTTP_BAD,
};

struct http_reader {
    struct http_message message;
    uint64_t max_body;   /* This bounds what is held, so a stream that is consumed as it comes may be longer. */
    uint64_t set_aside;  /* The owner holds so much of the body elsewhere, and it counts towards `max_body`. */
    uint64_t body_left;  /* This is the rest of a declared length, and 0 for any other framing. */
    const char *problem; /* This is set after HTTP_BAD. */
    int problem_status;  /* A server answers with this status. */
    bool begun, head_done;
    bool has_body; /* Only a request has this. */

    bool in_value, in_headers, after_cr, chunked, done;
    struct http_chunks chunks;
    uint64_t parser[6];
};

/* Starts on the next message, and frees the last. */
void http_reader_reset(struct http_reader *reader, bool requests);

/* As recv(). A body of known length lands in place; otherwise *input is valid until the next call on any reader. */
ssize_t http_reader_receive(struct http_reader *reader, int fd, struct str *input);

/* Consumes *input up to the next event. */
enum http_progress http_reader_feed(struct http_reader *reader, struct str *input);

/* At the end of the input: true if that is what ends the message. */
bool http_reader_ends_at_eof(struct http_reader *reader);

const char *http_status_text(int status);
