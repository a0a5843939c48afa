/* HTTP framing: the same messages come out however the bytes are chopped. */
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

/* False if it is refused. */
static bool read_all(struct str text, size_t piece, bool requests, uint64_t *digest)
{
    struct http_reader reader = {.max_body = 4 * KIB};
    http_reader_reset(&reader, requests);
    enum http_progress progress = HTTP_NEED_MORE;
    bool open = true;
    while (text.len && progress != HTTP_BAD && open) {
        struct str input = str_slice(text, 0, MIN(piece, text.len));
        size_t length = input.len;
        progress = http_reader_feed(&reader, &input);
        text = str_slice(text, length - input.len, text.len);
        if (progress == HTTP_MESSAGE_DONE) {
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
