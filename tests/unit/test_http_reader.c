/* Each message is read whole, in two parts split at every byte, and byte by byte. The verdict must be the same. */
#include "net/http_reader.h"
#include "tests/unit/test.h"

#define POST "POST /a HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
#define REPLY "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
#define NEXT "GET /next HTTP/1.1\r\n\r\n"

/* What was read: "TARGET HOST BODY|WHAT IS LEFT", with " closes" before the bar if it does. Otherwise the status. */
static void read_in_parts(struct str text, size_t first, size_t later, struct buf *verdict)
{
    struct http_reader reader = {.max_body = 16};
    http_reader_reset(&reader, !str_starts(text, "HTTP/"));
    enum http_progress progress = HTTP_NEED_MORE;
    for (size_t at = 0, end = first; progress != HTTP_BAD && progress != HTTP_MESSAGE_DONE && at < text.len;) {
        struct str input = str_slice(text, at, MIN(end, text.len));
        progress = http_reader_feed(&reader, &input);
        at = (size_t)(input.ptr - text.ptr);
        end += at == end ? later : 0;
        const struct http_message *message = &reader.message;
        if (progress == HTTP_MESSAGE_DONE)
            buf_printf(verdict, "%.*s %.*s %.*s%s|%s", STR_ARG(http_target(message)),
                       STR_ARG(http_header(message, "host")), STR_ARG(buf_str(&message->body)),
                       message->keep_alive ? "" : " closes", text.ptr + at);
    }
    if (progress != HTTP_MESSAGE_DONE)
        buf_printf(verdict, "%d", reader.problem_status);
    http_message_free(&reader.message);
}

static void expect(const char *message, const char *expected)
{
    struct str text = str_from(message);
    struct buf verdict = {0};
    for (size_t split = 0; split <= text.len; split++, verdict.len = 0) {
        read_in_parts(text, split ? split : 1, split ? text.len : 1, &verdict);
        if (strcmp(buf_text(&verdict), expected) != 0)
            fail_msg("split at %zu, this gave \"%s\" and not \"%s\":\n%s", split, verdict.ptr, expected, message);
    }
    buf_free(&verdict);
}

static void expect_both_ways(const char *chunks, const char *body)
{
    for (int is_reply = 0; is_reply < 2; is_reply++) {
        char *message = mem_printf("%s%s" NEXT, is_reply ? REPLY : POST, chunks);
        char *expected = body ? mem_printf("%s  %s|" NEXT, is_reply ? "" : "/a", body) : mem_strdup("400");
        expect(message, expected);
        free(message);
        free(expected);
    }
}

TEST(sound_chunks_give_their_data)
{
    expect_both_ways("0\r\n\r\n", "");
    expect_both_ways("2\r\nab\r\n00A\r\n\r\n0\r\n\r\n\n\rc\r\n000\r\n\r\n", "ab\r\n0\r\n\r\n\n\rc");
    expect_both_ways("1;a=\"b; c\"\r\nx\r\n1 \t; d\r\ny\r\n1 \r\nz\r\n0;e\r\n\r\n", "xyz");
    expect_both_ways("1\r\nx\r\n0\r\nHost: late\r\nEmpty:\r\n\r\n", "x");
}

TEST(faulty_chunks_are_refused)
{
    static const char *const faulty[] = {
        "2\r\nabXX0\r\n\r\n",
        "2\r\nab0\r\n\r\n",
        "2\r\nab\n0\r\n\r\n",
        "2\r\nab\rX0\r\n\r\n",
        "2\r\nabX\n0\r\n\r\n",
        "2\nab\r\n0\r\n\r\n",
        "2\rXab\r\n0\r\n\r\n",
        "2;a\nb\r\nab\r\n0\r\n\r\n",
        "2;a=\"\n\"\r\nab\r\n0\r\n\r\n",
        "2;a\rb\r\nab\r\n0\r\n\r\n",
        "2;\x01\r\nab\r\n0\r\n\r\n",
        "2 2\r\nab\r\n0\r\n\r\n",
        " 2\r\nab\r\n0\r\n\r\n",
        "0x2\r\nab\r\n0\r\n\r\n",
        "-2\r\nab\r\n0\r\n\r\n",
        ";a\r\n\r\n",
        "\r\n\r\n",
        "10000000000000002\r\nab\r\n0\r\n\r\n",
        "0\n\r\n",
        "0\r\n\n",
        "0\r\n\rX",
        "0\r\n",
        "0\r\nA: b\n\r\n",
        "0\r\nA\r\n\r\n",
        "0\r\n: b\r\n\r\n",
    };
    for (size_t i = 0; i < COUNT_OF(faulty); i++)
        expect_both_ways(faulty[i], NULL);
}

TEST(chunks_are_bounded)
{
    expect(POST "9\r\n123456789\r\n8\r\n12345678\r\n0\r\n\r\n", "413");
    char *endless = mem_printf(POST "1;%0*d", (int)HTTP_MAX_HEAD_BYTES, 0);
    struct buf verdict = {0};
    read_in_parts(str_from(endless), KIB, KIB, &verdict);
    assert_string_equal(buf_text(&verdict), "400");
    buf_free(&verdict);
    free(endless);
}

TEST(an_absolute_target_becomes_a_path_and_a_host)
{
    expect("GET http://a:1/b/c?d=http://e HTTP/1.1\r\nHost: other\r\n\r\n", "/b/c?d=http://e a:1 |");
    expect("GET HTTPS://[::1]?d HTTP/1.1\r\n\r\n", "/?d [::1] |");
    expect("POST http://a HTTP/1.1\r\nEmpty:\r\nContent-Length: 1\r\n\r\nx", "/ a x|");
    expect("GET /b/http://a/c HTTP/1.1\r\nHost: h\r\n\r\n", "/b/http://a/c h |");
    expect("GET ftp://a/b HTTP/1.1\r\n\r\n", "400");
    expect("GET http://user@a/b HTTP/1.1\r\n\r\n", "400");
    expect("GET http:///b HTTP/1.1\r\n\r\n", "400");
}

TEST(a_head_must_have_one_reading)
{
    expect("GET / HTTP/1.1\r\n\r\n", "/  |");
    expect("GET / HTTP/1.1\nHost: a\n\n", "/ a |");
    expect("POST / HTTP/1.1\nTransfer-Encoding: chunked\n\n1\r\nx\r\n0\r\n\r\n", "/  x|");
    expect("GET / HTTP/1.1\r\nHost: a\r\nhOST: a\r\n\r\n", "400");
    expect("GET http://a/ HTTP/1.1\r\nHost:\r\nHost: a\r\n\r\n", "400");
    expect("GET / HTTP/1.1\r\nHost: a\r\n\rX", "400");
    expect("GET / HTTP/1.1\r\nA:\rXHost: a\r\n\r\n", "400");
    expect("HTTP/1.1 200 OK\rXContent-Length: 0\r\n\r\n", "400");
    expect("POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", "400");
}

TEST(chunks_in_http_1_0_never_keep_the_connection)
{
    expect("POST / HTTP/1.0\r\nConnection: keep-alive\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", "400");
    expect("POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n", "/  x closes|");
    expect("POST / HTTP/1.0\r\nConnection: keep-alive\r\nContent-Length: 1\r\n\r\nx", "/  x|");
    expect("HTTP/1.0 200 OK\r\nConnection: keep-alive\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n",
           "  x closes|");
}

RUN_TESTS(cmocka_unit_test(sound_chunks_give_their_data), cmocka_unit_test(faulty_chunks_are_refused),
          cmocka_unit_test(chunks_are_bounded), cmocka_unit_test(an_absolute_target_becomes_a_path_and_a_host),
          cmocka_unit_test(a_head_must_have_one_reading),
          cmocka_unit_test(chunks_in_http_1_0_never_keep_the_connection))
