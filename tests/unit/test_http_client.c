/* What the client does when a server closes a pooled connection just as it is reused. */
#include "net/http_client.h"
#include "tests/unit/test.h"

#include <netinet/in.h>
#include <unistd.h>

static struct {
    struct event_base *base;
    struct http_origin *origin;
    struct http_call *call;
    struct http_result result;
    int listener, drops;
} rig;

static void on_done(void *arg, const struct http_result *result)
{
    (void)arg;
    rig.call = NULL;
    rig.result = *result;
}

static void on_dropped(void *arg)
{
    (void)arg;
    rig.drops++;
}

static void start_call(bool retry_stale)
{
    static const struct http_call_handler handler = {.done = on_done};
    struct http_request request = {.method = "POST",
                                   .target = STR("/x"),
                                   .body = (struct str[]){STR("one,"), STR("two")},
                                   .body_parts = 2,
                                   .timeout_ns = 30 * SECOND,
                                   .retry_stale = retry_stale};
    rig.call = http_call_start(rig.origin, &request, &handler, NULL);
}

static void await_result(enum http_outcome outcome)
{
    while (rig.call)
        event_base_loop(rig.base, EVLOOP_ONCE);
    assert_int_equal(rig.result.outcome, outcome);
}

/* Accepts a connection, and turns the loop until the whole request has come on it. */
static int take_request(void)
{
    char text[256] = "";
    size_t length = 0;
    int fd = -1;
    while (!strstr(text, "\r\n\r\none,two")) {
        require(rig.call);
        event_base_loop(rig.base, EVLOOP_NONBLOCK);
        fd = fd < 0 ? accept(rig.listener, NULL, NULL) : fd;
        ssize_t count = fd < 0 ? 0 : recv(fd, text + length, sizeof text - 1 - length, MSG_DONTWAIT);
        length += (size_t)MAX(count, 0);
    }
    assert_true(str_starts(str_from(text), "POST /x HTTP/1.1\r\n"));
    return fd;
}

static int serve_request(void)
{
    struct str reply = STR("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n");
    int fd = take_request();
    assert_int_equal(write(fd, reply.ptr, reply.len), reply.len);
    await_result(HTTP_REPLIED);
    return fd;
}

/* Leaves a connection in the pool that the server has closed, which the client has not yet noticed. */
static int set_up(void **state)
{
    (void)state;
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    rig.listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    require(rig.listener >= 0 && bind(rig.listener, (struct sockaddr *)&address, sizeof address) == 0);
    require(listen(rig.listener, 4) == 0);
    getsockname(rig.listener, (struct sockaddr *)&address, &(socklen_t){sizeof address});
    rig.base = loop_new(false);
    rig.origin = http_origin_new(rig.base, &(struct http_url){.endpoint = {"127.0.0.1", ntohs(address.sin_port)}});
    rig.drops = 0;
    http_origin_watch(rig.origin, on_dropped, NULL);
    start_call(true);
    close(serve_request());
    assert_false(rig.result.retried);
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    assert_int_equal(rig.drops, 1);
    http_origin_free(rig.origin);
    event_base_free(rig.base);
    close(rig.listener);
    return 0;
}

TEST(a_stale_connection_is_reported_unless_a_retry_is_asked_for)
{
    start_call(false);
    await_result(HTTP_STALE);
}

TEST(a_retry_sends_the_whole_request_again)
{
    start_call(true);
    close(serve_request());
    assert_true(rig.result.retried);
}

TEST(there_is_only_one_retry)
{
    start_call(true);
    close(take_request());
    await_result(HTTP_BROKEN);
}

TEST(a_retry_that_cannot_connect_says_that_it_was_one)
{
    shutdown(rig.listener, SHUT_RDWR);
    start_call(true);
    await_result(HTTP_PORT_CLOSED);
    assert_true(rig.result.retried);
}

#define WITH_RIG(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

RUN_TESTS(WITH_RIG(a_stale_connection_is_reported_unless_a_retry_is_asked_for),
          WITH_RIG(a_retry_sends_the_whole_request_again), WITH_RIG(there_is_only_one_retry),
          WITH_RIG(a_retry_that_cannot_connect_says_that_it_was_one))
