/*
 * GET /tailgate/v1/traces and /tailgate/. A worker makes one piece of the dump at a time, and the next only when the
 * client has taken the last, so a dump costs constant memory and a slow reader holds no thread.
 */
#include "base/log.h"
#include "dispatch/routes/routes.h"
#include "trace/export/dump.h"

#include <assert.h>
#include <stdlib.h>

#define MAX_DUMPS 8

struct download {
    struct daemon *daemon;
    struct http_exchange *exchange; /* NULL once the client has left */
    bool busy;                      /* the store or the worker holds it */
    bool begun;

    struct dump_query query;
    struct reader *reader;
    struct dump *dump;
    struct buf piece;
    enum dump_progress progress;
    struct error error;
};

static void download_free(struct download *download)
{
    download->daemon->dumps--;
    dump_free(download->dump);
    reader_close(download->reader);
    dump_query_free(&download->query);
    buf_free(&download->piece);
    free(download);
}

static void make_piece(void *arg)
{
    struct download *download = arg;
    download->piece.len = 0;
    if (!download->reader && (download->reader = reader_open(&download->daemon->store_options, &download->error)))
        download->dump = dump_new(download->reader, &download->query);
    download->progress = download->dump ? dump_next(download->dump, &download->piece, &download->error) : DUMP_FAILED;
}

static void on_piece(void *arg);

static void next_piece(void *arg)
{
    struct download *download = arg;
    if (!download->exchange) {
        download_free(download);
        return;
    }
    download->busy = true;
    worker_run(download->daemon->dump_worker, make_piece, on_piece, download);
}

static void begin(struct download *download)
{
    char *headers = mem_printf("Content-Type: %s\r\nCache-Control: no-store\r\nX-Content-Type-Options: nosniff\r\n",
                               dump_content_type(download->query.format));
    if (download->progress == DUMP_DONE)
        http_reply(download->exchange, 200, str_from(headers), buf_str(&download->piece));
    else
        http_stream_begin(download->exchange, 200, str_from(headers));
    free(headers);
}

/* False once the reply is over. */
static bool send_piece(struct download *download)
{
    bool first = !download->begun;
    download->begun = true;
    if (download->progress == DUMP_FAILED) {
        log_warn("a dump failed: %s", download->error.text);
        if (first)
            http_reply_error(download->exchange, 503, "store_unreadable", "%s", download->error.text);
        else
            http_break(download->exchange);
        return false;
    }
    if (first)
        begin(download);
    if (download->progress == DUMP_DONE) {
        if (!first)
            http_stream_end(download->exchange, buf_str(&download->piece));
        return false;
    }
    if (http_stream_write(download->exchange, buf_str(&download->piece)))
        next_piece(download); /* The worker has the download from here on, so nothing in it may be read. */
    return true;
}

static void on_piece(void *arg)
{
    struct download *download = arg;
    download->busy = false;
    if (!download->exchange || !send_piece(download))
        download_free(download);
}

/* A write that finds the client behind asks for no next piece, so the worker cannot have the download now. */
static void on_drained(void *arg)
{
    struct download *download = arg;
    assert(!download->busy);
    next_piece(download);
}

static void on_gone(void *arg)
{
    struct download *download = arg;
    download->exchange = NULL;
    if (!download->busy)
        download_free(download);
}

static bool read_query(struct str text, struct dump_query *query, struct error *error)
{
    bool sound = true;
    struct buf decoded = {0};
    for (struct str name, value; sound && query_next(&text, &name, &value); decoded.len = 0) {
        url_decode(value, true, &decoded);
        sound = dump_query_set(query, name, buf_str(&decoded), error);
    }
    buf_free(&decoded);
    return sound;
}

static void start_download(struct daemon *daemon, struct http_exchange *exchange, struct str format)
{
    static const struct http_handler handler = {.gone = on_gone, .drained = on_drained};
    struct download *download = mem_zalloc(sizeof *download);
    *download = (struct download){.daemon = daemon, .exchange = exchange, .busy = true};
    daemon->dumps++;
    if (!dump_query_set(&download->query, STR("format"), format, &download->error) ||
        !read_query(http_query(http_request_of(exchange)), &download->query, &download->error)) {
        http_reply_error(exchange, 400, "invalid_filter", "%s", download->error.text);
    } else if (daemon->dumps > MAX_DUMPS) {
        http_reply_error(exchange, 429, "too_many_dumps",
                         "%d dumps are being read already; try again when one has ended", MAX_DUMPS);
    } else {
        http_accept(exchange, &handler, download);
        store_flush(daemon->tracer.store, next_piece, download);
        return;
    }
    download_free(download);
}

void traces_route(void *arg, struct http_exchange *exchange)
{
    start_download(arg, exchange, STR("jsonl"));
}

void report_route(void *arg, struct http_exchange *exchange)
{
    start_download(arg, exchange, STR("html"));
}
