/* Makes one HTTP call to the daemon, on an event loop of its own. */
#include "cli/fetch.h"

#include <stdlib.h>

struct fetching {
    struct event_base *base;
    struct http_call *call;
    const char *url;
    fetch_sink_fn *sink;
    void *arg;
    int status;
    enum fetch_result result;
    struct error *error;
};

static void on_head(void *arg, const struct http_message *reply)
{
    ((struct fetching *)arg)->status = reply->status;
}

static void on_data(void *arg, struct buf *body)
{
    struct fetching *f = arg;
    if (f->status != 200)
        return;
    bool taken = f->sink(f->arg, buf_str(body), f->error);
    body->len = 0;
    if (!taken) {
        http_call_cancel(&f->call);
        event_base_loopbreak(f->base);
    }
}

static void on_done(void *arg, const struct http_result *result)
{
    struct fetching *f = arg;
    struct str body = buf_str(&result->reply->body);
    if (result->outcome != HTTP_REPLIED) {
        f->result = result->outcome == HTTP_PORT_CLOSED ? FETCH_NO_DAEMON : FETCH_FAILED;
        error_set(f->error, "%s the daemon at %s: %s; TAILGATE_URL says where it is",
                  f->status ? "lost" : "cannot reach", f->url, result->problem);
    } else if (f->status != 200) {
        char *message = json_string_dup(json_get(json_get(json_parse(body, NULL), "error"), "message"));
        error_set(f->error, "%s answered with status %d: %s", f->url, f->status,
                  message ? message : "it may not be tailgate");
        free(message);
    } else if (f->sink(f->arg, body, f->error)) {
        f->result = FETCH_OK;
    }
    event_base_loopbreak(f->base);
}

enum fetch_result fetch(const struct config *config, struct str target, uint64_t timeout_ns, fetch_sink_fn *sink,
                        void *arg, struct error *error)
{
    static const struct http_call_handler handler = {on_head, on_data, on_done};
    struct http_url url;
    if (!http_url_parse(str_from(config_url(config)), &url, error))
        return FETCH_FAILED;
    struct buf headers = {0};
    if (config->serve.token)
        buf_printf(&headers, "Authorization: Bearer %s\r\n", config->serve.token);
    struct fetching f = {loop_new(false), NULL, config_url(config), sink, arg, 0, FETCH_FAILED, error};
    struct http_origin *origin = http_origin_new(f.base, &url);
    struct http_request request = {
        .method = "GET", .target = target, .headers = buf_str(&headers), .timeout_ns = timeout_ns};
    f.call = http_call_start(origin, &request, &handler, &f);
    event_base_dispatch(f.base);
    http_origin_free(origin);
    event_base_free(f.base);
    buf_free(&headers);
    return f.result;
}

bool fetch_gather(void *body, struct str data, struct error *error)
{
    (void)error;
    buf_add_str(body, data);
    return true;
}
