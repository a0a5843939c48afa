/*
 * A connection carries one exchange at a time, so one struct is both. It is freed only from its own events: a reply
 * that finishes elsewhere sets `later`, and the connection moves on from there.
 */
#include "net/http_server.h"

#include "base/json_write.h"
#include "base/list.h"
#include "net/conn.h"
#include "net/http_reader.h"
#include "net/listener.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define STREAM_QUEUE_BYTES (256 * KIB)
#define PIPELINE_BYTES (256 * KIB)
#define LINGER_NS (10 * SECOND)

enum state {
    READING,   /* a request is arriving */
    ANSWERING, /* it is whole, and its reply is not; what arrives is kept for later */
    FLUSHING,  /* the reply is whole, and not all sent */
    LINGERING, /* our side is shut. Closing with unread input would reset, and the client could lose the reply */
};

struct http_server {
    struct event_base *base;
    struct http_server_options options;
    struct listener *listener;
    struct list exchanges;
    struct buf head; /* scratch */
};

struct http_exchange {
    struct conn conn;
    struct http_server *server;
    struct link link;
    struct timer later;
    struct http_reader reader;
    struct buf pipelined;
    struct buf stream_head; /* goes out with the first data */
    const struct http_handler *handler;
    void *arg;
    enum state state;
    bool closing, head_only, chunked, stalled, paused;
};

static void drop_handler(struct http_exchange *x)
{
    const struct http_handler *handler = x->handler;
    x->handler = NULL;
    if (handler && handler->gone)
        handler->gone(x->arg);
}

static void exchange_free(struct http_exchange *x)
{
    conn_close(&x->conn);
    drop_handler(x);
    timer_stop(&x->later);
    list_remove(&x->server->exchanges, &x->link);
    http_message_free(&x->reader.message);
    buf_free(&x->pipelined);
    buf_free(&x->stream_head);
    free(x);
}

static void set_paused(struct http_exchange *x, bool paused)
{
    if (x->paused != paused)
        conn_set_reading(&x->conn, !paused);
    x->paused = paused;
}

static void start_reading(struct http_exchange *x)
{
    http_reader_reset(&x->reader, true);
    x->state = READING;
    x->head_only = x->stalled = false;
}

static void refuse_message(struct http_exchange *x)
{
    const struct http_server_options *options = &x->server->options;
    drop_handler(x);
    x->closing = true;
    if (x->reader.problem_status == 413)
        http_reply_error(x, 413, "body_too_large", "the body exceeds the limit of %llu bytes%s",
                         (unsigned long long)options->max_body,
                         options->max_body_remedy ? options->max_body_remedy : "");
    else
        http_reply_error(x, x->reader.problem_status, "bad_http", "malformed HTTP request: %s", x->reader.problem);
}

static void route(struct http_exchange *x)
{
    const struct http_message *request = &x->reader.message;
    x->closing = !request->keep_alive;
    x->chunked = !request->http_1_0;
    x->head_only = strcmp(request->method, "HEAD") == 0;
    x->server->options.route(x->server->options.arg, x);
    if (x->handler && x->reader.has_body && x->chunked && str_is_nocase(http_header(request, "expect"), "100-continue"))
        conn_write(&x->conn, &STR("HTTP/1.1 100 Continue\r\n\r\n"), 1, 1);
}

/* Parses until the input ends or a request is whole, and keeps what is left. */
static void consume(struct http_exchange *x, struct str input)
{
    while (input.len && x->state == READING) {
        enum http_progress progress = http_reader_feed(&x->reader, &input);
        if (progress == HTTP_BAD) {
            refuse_message(x);
        } else if (progress == HTTP_HEAD_DONE) {
            if (!x->reader.has_body) /* finish it first, so that an answer at once keeps the connection */
                progress = http_reader_feed(&x->reader, &input);
            if (progress == HTTP_MESSAGE_DONE)
                x->state = ANSWERING;
            route(x);
        } else if (progress == HTTP_NEED_MORE && x->handler && x->handler->body) {
            x->handler->body(x->arg, buf_str(&x->reader.message.body));
        }
        if (progress == HTTP_MESSAGE_DONE && x->handler) {
            x->state = ANSWERING;
            x->handler->complete(x->arg, x);
        }
    }
    if (!x->closing)
        buf_add_str(&x->pipelined, input);
    set_paused(x, x->pipelined.len >= PIPELINE_BYTES);
}

static void on_readable(struct conn *conn)
{
    struct http_exchange *x = CONTAINER_OF(conn, struct http_exchange, conn);
    struct str input;
    ssize_t count = http_reader_receive(&x->reader, conn->fd, &input);
    if (count > 0)
        consume(x, input);
    else if (count == 0 && x->state == FLUSHING)
        set_paused(x, true); /* it may still be reading */
    else if (count == 0 || (errno != EAGAIN && errno != EINTR))
        exchange_free(x);
}

/* Moves on from a reply that has been sent. */
static void on_later(void *arg)
{
    struct http_exchange *x = arg;
    if (x->state == LINGERING) {
        exchange_free(x);
    } else if (x->closing) {
        shutdown(x->conn.fd, SHUT_WR);
        x->state = LINGERING;
        set_paused(x, false);
        timer_after(&x->later, LINGER_NS);
    } else {
        struct buf pipelined = buf_take(&x->pipelined);
        start_reading(x);
        consume(x, buf_str(&pipelined));
        buf_free(&pipelined);
    }
}

static void on_writable(struct conn *conn)
{
    struct http_exchange *x = CONTAINER_OF(conn, struct http_exchange, conn);
    if (conn->failure) {
        exchange_free(x);
    } else if (x->state == FLUSHING) {
        timer_soon(&x->later);
    } else if (x->stalled) {
        x->stalled = false;
        if (x->handler && x->handler->drained)
            x->handler->drained(x->arg);
    }
}

static void on_accepted(void *arg, int fd)
{
    static const struct conn_events events = {on_readable, on_writable};
    struct http_exchange *x = mem_zalloc(sizeof *x);
    x->server = arg;
    x->reader.max_body = x->server->options.max_body;
    list_append(&x->server->exchanges, &x->link);
    timer_init(&x->later, x->server->base, on_later, x);
    start_reading(x);
    conn_init(&x->conn, &events);
    conn_attach(&x->conn, x->server->base, fd, false);
}

struct http_server *http_server_new(struct event_base *base, struct endpoint *endpoint,
                                    const struct http_server_options *options, struct error *error)
{
    struct http_server *server = mem_zalloc(sizeof *server);
    *server = (struct http_server){.base = base, .options = *options};
    server->listener = listener_new(base, endpoint, on_accepted, server, error);
    if (server->listener)
        return server;
    free(server);
    return NULL;
}

void http_server_free(struct http_server *server)
{
    if (!server)
        return;
    listener_free(server->listener);
    LIST_FOR_EACH (x, &server->exchanges, struct http_exchange, link)
        exchange_free(x);
    buf_free(&server->head);
    free(server);
}

bool http_server_flushing(const struct http_server *server)
{
    LIST_FOR_EACH (x, &server->exchanges, struct http_exchange, link)
        if (x->state == FLUSHING && conn_queued(&x->conn))
            return true;
    return false;
}

struct http_message http_take_request(struct http_exchange *x)
{
    struct http_message request = x->reader.message;
    x->reader.message = (struct http_message){0};
    return request;
}

const struct http_message *http_request_of(struct http_exchange *x)
{
    return &x->reader.message;
}

void http_accept(struct http_exchange *x, const struct http_handler *handler, void *arg)
{
    x->handler = handler;
    x->arg = arg;
}

/* Everything but the framing header and the blank line. */
static void format_head(struct http_exchange *x, int status, struct str headers, struct buf *head)
{
    x->closing |= x->state == READING; /* the rest of the request will not be read */
    buf_add_text(head, "HTTP/1.1 ");
    buf_add_u64(head, (uint64_t)status);
    buf_add_char(head, ' ');
    buf_add_text(head, http_status_text(status));
    buf_add_text(head, "\r\n");
    buf_add_str(head, headers);
    if (x->closing)
        buf_add_text(head, "Connection: close\r\n");
    else if (!x->chunked)
        buf_add_text(head, "Connection: keep-alive\r\n");
}

static void finish(struct http_exchange *x)
{
    x->handler = NULL;
    x->state = FLUSHING;
    http_reader_reset(&x->reader, true);
    if (conn_queued(&x->conn) || x->conn.failure)
        return;
    if (x->closing || x->pipelined.len)
        timer_soon(&x->later);
    else
        start_reading(x);
}

void http_reply(struct http_exchange *x, int status, struct str headers, struct str body)
{
    struct buf *head = &x->server->head;
    head->len = 0;
    format_head(x, status, headers, head);
    buf_add_text(head, "Content-Length: ");
    buf_add_u64(head, body.len);
    buf_add_text(head, "\r\n\r\n");
    conn_write(&x->conn, (struct str[]){buf_str(head), body}, x->head_only ? 1 : 2, 2);
    finish(x);
}

void http_reply_json(struct http_exchange *x, int status, struct buf *json)
{
    http_reply(x, status, HTTP_JSON, buf_str(json));
    buf_free(json);
}

void http_format_error(struct buf *out, int status, const char *code, const char *message)
{
    json_open_object(out, NULL);
    json_open_object(out, "error");
    json_put_text(out, "message", message);
    json_put_text(out, "type",
                  status == 401  ? "authentication_error"
                  : status < 500 ? "invalid_request_error"
                                 : "server_error");
    json_put_text(out, "code", code);
    json_close_object(out);
    json_close_object(out);
}

void http_reply_error(struct http_exchange *x, int status, const char *code, const char *format, ...)
{
    char message[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    struct buf json = {0};
    http_format_error(&json, status, code, message);
    http_reply_json(x, status, &json);
}

void http_stream_begin(struct http_exchange *x, int status, struct str headers)
{
    x->closing |= !x->chunked;
    format_head(x, status, headers, &x->stream_head);
    buf_add_text(&x->stream_head, x->chunked ? "Transfer-Encoding: chunked\r\n\r\n" : "\r\n");
}

static void write_chunk(struct http_exchange *x, struct str data, bool last)
{
    char size[20];
    struct str parts[5] = {buf_str(&x->stream_head)};
    size_t count = 1;
    if (data.len && x->chunked)
        parts[count++] = (struct str){size, (size_t)snprintf(size, sizeof size, "%zx\r\n", data.len)};
    parts[count++] = data;
    if (data.len && x->chunked)
        parts[count++] = STR("\r\n");
    if (last && x->chunked)
        parts[count++] = STR("0\r\n\r\n");
    conn_write(&x->conn, parts, x->head_only ? 1 : count, count);
    buf_free(&x->stream_head);
}

bool http_stream_write(struct http_exchange *x, struct str data)
{
    write_chunk(x, data, false);
    x->stalled |= conn_queued(&x->conn) >= STREAM_QUEUE_BYTES;
    return !x->stalled;
}

void http_stream_end(struct http_exchange *x, struct str last)
{
    write_chunk(x, last, true);
    finish(x);
}

void http_break(struct http_exchange *x)
{
    x->closing = true;
    finish(x);
}
