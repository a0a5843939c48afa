/*
 * `instant COUNT FILE`: backends that pose as SGLang and answer every generation with the file, at once. If the file
 * begins with "data:", each of its frames is written by itself. Prints the URLs.
 */
#include "net/files.h"
#include "net/http_server.h"
#include "protocol/sse.h"

#include <stdio.h>
#include <stdlib.h>

#define INFO                                                                                                          \
    "{\"model_path\":\"m\",\"served_model_name\":\"m\",\"is_generation\":true,\"incremental_streaming_output\":true," \
    "\"max_running_requests\":256,\"max_total_num_tokens\":2000000}"

static void answer(void *arg, struct http_exchange *exchange)
{
    struct str reply = buf_str(arg), path = http_path(http_request_of(exchange));
    if (str_is(path, "/v1/models")) {
        http_reply(exchange, 200, HTTP_JSON,
                   STR("{\"data\":[{\"id\":\"m\",\"owned_by\":\"sglang\",\"max_model_len\":131072}]}"));
    } else if (!str_is(path, "/generate")) {
        http_reply(exchange, 200, HTTP_JSON, STR(INFO));
    } else if (!str_starts(reply, "data:")) {
        http_reply(exchange, 200, HTTP_JSON, reply);
    } else {
        http_stream_begin(exchange, 200, STR("Content-Type: text/event-stream\r\n"));
        for (size_t length; (length = sse_frame_length(reply, 0)); reply = str_slice(reply, length, reply.len))
            http_stream_write(exchange, str_slice(reply, 0, length));
        http_stream_end(exchange, STR(""));
    }
}

static void route(void *arg, struct http_exchange *exchange)
{
    static const struct http_handler handler = {.complete = answer};
    http_accept(exchange, &handler, arg);
}

int main(int argc, char **argv)
{
    static struct buf reply;
    struct event_base *base = loop_new(false);
    struct error error = {"usage: instant COUNT FILE"};
    uint64_t count = 0;
    bool started = argc == 3 && str_to_u64(str_from(argv[1]), &count) && read_file(argv[2], &reply, &error);
    for (uint64_t i = 0; started && i < count; i++) {
        struct endpoint endpoint = {"127.0.0.1", 0};
        started =
            http_server_new(base, &endpoint, &(struct http_server_options){64 * MIB, NULL, route, &reply}, &error);
        printf("http://127.0.0.1:%u%c", endpoint.port, i + 1 < count ? ',' : '\n');
    }
    if (!started) {
        fprintf(stderr, "%s\n", error.text);
        return EXIT_FAILURE;
    }
    fflush(stdout);
    return event_base_dispatch(base);
}
