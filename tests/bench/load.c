/*
 * `load URL BODIES COUNT AT_ONCE RATE`: posts the lines of the file BODIES in turn, so many at once; or, if RATE is not
 * 0, at that many a second whatever the replies do. Prints the bytes received and each request's microseconds.
 */
#include "net/files.h"
#include "net/http_client.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static struct {
    struct event_base *base;
    struct http_origin *origin;
    struct buf file;
    struct str rest;
    struct timer timer;
    uint64_t count, at_once, rate, sent, done, bytes, began_ns;
    uint64_t *times_ns; /* when each was sent, and then how long it took */
} run;

static void send_one(void);

static void on_data(void *arg, struct buf *body)
{
    (void)arg;
    run.bytes += body->len;
    body->len = 0;
}

static void on_done(void *arg, const struct http_result *result)
{
    uint64_t *time_ns = arg;
    if (result->outcome != HTTP_REPLIED || result->reply->status != 200) {
        fprintf(stderr, "status %d: %s\n", result->reply->status,
                result->problem ? result->problem : buf_text(&result->reply->body));
        exit(EXIT_FAILURE);
    }
    *time_ns = clock_now() - *time_ns;
    run.bytes += result->reply->body.len;
    if (++run.done == run.count)
        event_base_loopbreak(run.base);
    else if (!run.rate && run.sent < run.count)
        send_one();
}

static void send_one(void)
{
    static const struct http_call_handler handler = {.data = on_data, .done = on_done};
    struct str body;
    if (!run.rest.ptr)
        run.rest = str_trim(buf_str(&run.file));
    str_next(&run.rest, '\n', &body);
    struct http_request request = {.method = "POST",
                                   .target = STR(""),
                                   .headers = STR("Content-Type: application/json\r\n"),
                                   .body = &body,
                                   .body_parts = 1};
    run.times_ns[run.sent] = clock_now();
    http_call_start(run.origin, &request, &handler, &run.times_ns[run.sent++]);
}

static void on_time(void *arg)
{
    (void)arg;
    send_one();
    if (run.sent < run.count)
        timer_at(&run.timer, run.began_ns + run.sent * SECOND / run.rate);
}

int main(int argc, char **argv)
{
    struct http_url url;
    struct error error = {"usage: load URL BODIES COUNT AT_ONCE RATE"};
    if (argc != 6 || !http_url_parse(str_from(argv[1]), &url, &error) || !read_file(argv[2], &run.file, &error) ||
        !str_to_u64(str_from(argv[3]), &run.count) || !str_to_u64(str_from(argv[4]), &run.at_once) ||
        !str_to_u64(str_from(argv[5]), &run.rate)) {
        fprintf(stderr, "%s\n", error.text);
        return EXIT_FAILURE;
    }
    run.base = loop_new(run.rate);
    run.origin = http_origin_new(run.base, &url);
    run.times_ns = mem_zalloc(run.count * sizeof *run.times_ns);
    run.began_ns = clock_now();
    timer_init(&run.timer, run.base, on_time, NULL);
    if (run.rate)
        timer_soon(&run.timer);
    while (!run.rate && run.sent < MIN(run.at_once, run.count))
        send_one();
    event_base_dispatch(run.base);
    printf("%" PRIu64 "\n", run.bytes);
    for (uint64_t i = 0; i < run.count; i++)
        printf("%" PRIu64 "\n", run.times_ns[i] / 1000);
    return EXIT_SUCCESS;
}
