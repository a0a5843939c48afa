/* HTTP framing: the same messages come out however the bytes are chopped, and a chunked body has one reading. */
#include "base/hash.h"
#include "net/http_reader.h"
#include "net/url.h"
#include "tests/fuzz/fuzz.h"

static bool omit_none(struct str name)
{
    return !name.len;
}

static uint64_t digest_of(const struct http_message *message, uint64_t digest)
{
    struct buf lines = {0};
    http_copy_headers(message, omit_none, &lines);
    for (size_t i = 0; i < lines.len; i++) /* no header can smuggle in a line of its own */
        assert(lines.ptr[i] != '\n' || (i && lines.ptr[i - 1] == '\r'));
    for (struct str rest = http_query(message), name, value; query_next(&rest, &name, &value);)
        url_decode(value, true, &lines);
    buf_free(&lines);
    return hash_str(buf_str(&message->body), hash_str(http_target(message), digest));
}

static void check_request(const struct http_message *request)
{
    size_t hosts = 0;
    struct str name, value;
    for (size_t cursor = 0; http_next_header(request, &cursor, &name, &value);)
        hosts += str_is_nocase(name, "host");
    struct url url;
    assert(hosts <= 1 && !url_split_target(http_target(request), &url));
}

/* Takes a line off a chunked body that was accepted. */
static struct str take_line(struct str *rest)
{
    struct str line;
    bool taken = str_next(rest, '\n', &line);
    assert(taken && rest->ptr && line.len && memchr(line.ptr, '\r', line.len) == line.ptr + line.len - 1);
    return line;
}

/* Reads the chunks again in the plainest way, which must find the same body and the same end. */
static void check_chunks(struct str wire, struct str body)
{
    for (size_t size; (size = strtoull(take_line(&wire).ptr, NULL, 16));) {
        assert(size <= body.len && size <= wire.len && memcmp(wire.ptr, body.ptr, size) == 0);
        body = str_slice(body, size, body.len);
        wire = str_slice(wire, size, wire.len);
        assert(take_line(&wire).len == 1);
    }
    while (take_line(&wire).len > 1)
        continue;
    assert(!wire.len && !body.len);
}

/* False if it is refused. */
static bool read_all(struct str text, size_t piece, bool requests, uint64_t *digest)
{
    struct http_reader reader = {.max_body = 4 * KIB};
    http_reader_reset(&reader, requests);
    enum http_progress progress = HTTP_NEED_MORE;
    bool open = true;
    struct str after_head = STR_NONE;
    while (text.len && progress != HTTP_BAD && open) {
        struct str input = str_slice(text, 0, MIN(piece, text.len));
        size_t length = input.len;
        progress = http_reader_feed(&reader, &input);
        text = str_slice(text, length - input.len, text.len);
        if (progress == HTTP_HEAD_DONE)
            after_head = text;
        if (progress == HTTP_HEAD_DONE && requests)
            check_request(&reader.message);
        if (progress == HTTP_MESSAGE_DONE) {
            if (reader.chunked)
                check_chunks(str_slice(after_head, 0, after_head.len - text.len), buf_str(&reader.message.body));
            *digest = digest_of(&reader.message, *digest);
            open = reader.message.keep_alive;
            http_reader_reset(&reader, requests);
        }
    }
    http_message_free(&reader.message);
    return progress != HTTP_BAD;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct str text;
    unsigned choice = take_choice(data, size, &text);
    uint64_t whole = 0, chopped = 0;
    bool both = read_all(text, text.len, choice & 1, &whole);
    both &= read_all(text, choice / 2 + 1, choice & 1, &chopped);
    assert(!both || whole == chopped);
    return 0;
}
