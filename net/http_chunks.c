#include "net/http_chunks.h"

#include "net/http_message.h"

#define BAD_SIZE "a chunk's size must be a hexadecimal number"
#define BAD_TRAILER "a trailer must be a name, a colon and a value"

static bool is_token_byte(char byte)
{
    return byte > ' ' && byte < 0x7f && !strchr("\"(),/:;<=>?@[\\]{}", byte);
}

/* Takes a CR. */
static const char *end_line(struct http_chunks *chunks)
{
    chunks->owes_lf = true;
    switch (chunks->place) {
    case CHUNK_SIZE_START:
        return BAD_SIZE;
    case CHUNK_AFTER_DATA:
        chunks->place = CHUNK_SIZE_START;
        return NULL;
    case CHUNK_TRAILER_START:
        chunks->place = CHUNK_END;
        return NULL;
    case CHUNK_TRAILER_NAME:
        return BAD_TRAILER;
    default:
        chunks->place = chunks->left ? CHUNK_DATA : CHUNK_TRAILER_START;
        return NULL;
    }
}

/* Takes a byte of a chunk's first line, before any extension. */
static const char *take_size(struct http_chunks *chunks, char byte)
{
    int digit = hex_value(byte);
    if (digit >= 0 && chunks->place != CHUNK_AFTER_SIZE) {
        if (chunks->left >> 60)
            return "a chunk's size must fit in 64 bits";
        chunks->left = chunks->left << 4 | (uint64_t)digit;
        chunks->place = CHUNK_SIZE;
        return NULL;
    }
    if (chunks->place == CHUNK_SIZE_START || (byte != ';' && byte != ' ' && byte != '\t'))
        return BAD_SIZE;
    chunks->place = byte == ';' ? CHUNK_EXTENSION : CHUNK_AFTER_SIZE;
    return NULL;
}

static const char *take_trailer_name(struct http_chunks *chunks, char byte)
{
    bool ends = byte == ':' && chunks->place == CHUNK_TRAILER_NAME;
    chunks->place = ends ? CHUNK_TRAILER_VALUE : CHUNK_TRAILER_NAME;
    return ends || is_token_byte(byte) ? NULL : BAD_TRAILER;
}

/* Takes any byte that is not data. */
static const char *take_framing(struct http_chunks *chunks, char byte)
{
    if (++chunks->framing_bytes > HTTP_MAX_HEAD_BYTES)
        return "a chunk's extensions, or the trailers, exceed the limit of 65536 bytes";
    if (chunks->owes_lf != (byte == '\n'))
        return "the lines of a chunked body must end in CRLF";
    if (chunks->owes_lf) {
        chunks->owes_lf = false;
        return NULL;
    }
    if (byte == '\r')
        return end_line(chunks);
    switch (chunks->place) {
    case CHUNK_AFTER_DATA:
        return "a chunk's data must be followed by CRLF";
    case CHUNK_TRAILER_START:
    case CHUNK_TRAILER_NAME:
        return take_trailer_name(chunks, byte);
    case CHUNK_EXTENSION:
    case CHUNK_TRAILER_VALUE:
        return (unsigned char)byte < ' ' && byte != '\t' ? "a chunk extension or trailer holds a control character"
                                                         : NULL;
    default:
        return take_size(chunks, byte);
    }
}

const char *http_chunks_next(struct http_chunks *chunks, struct str *input, struct str *data)
{
    *data = STR("");
    while (input->len && !http_chunks_ended(chunks)) {
        if (chunks->place == CHUNK_DATA && !chunks->owes_lf) {
            *data = str_slice(*input, 0, MIN(chunks->left, input->len));
            *input = str_slice(*input, data->len, input->len);
            chunks->framing_bytes = 0;
            chunks->left -= data->len;
            if (!chunks->left)
                chunks->place = CHUNK_AFTER_DATA;
            return NULL;
        }
        const char *problem = take_framing(chunks, input->ptr[0]);
        if (problem)
            return problem;
        *input = str_slice(*input, 1, input->len);
    }
    return NULL;
}
