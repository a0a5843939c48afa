/* POST /tailgate/v1/waves: a whole wave in one call. Every item is checked before any is submitted. */
#include "base/json_write.h"
#include "base/settings.h"
#include "dispatch/routes.h"
#include "dispatch/spans.h"
#include "trace/transcode.h"

#include <stdlib.h>

#define MAX_SAMPLES (1U << 20)

struct item {
    struct request request;
    struct batch_call *call;
    struct hints hints; /* its wave's name belongs to the call */
    uint32_t samples;
};

struct batch_call {
    struct daemon *daemon;
    struct http_exchange *exchange;
    struct http_message message;
    bool msgpack;
    char *wave;
    struct item *items;
    size_t item_count;
    uint64_t samples, delivered, failed;
    struct buf line, packed;
};

static void batch_free(void *arg)
{
    struct batch_call *call = arg;
    for (size_t i = 0; i < call->item_count; i++) {
        request_release(&call->items[i].request);
        free(call->items[i].hints.group);
    }
    http_message_free(&call->message);
    buf_free(&call->line);
    buf_free(&call->packed);
    free(call->items);
    free(call->wave);
    free(call);
}

/* Results are finished work, so a slow reader only queues them. */
static void send_line(struct batch_call *call, bool last)
{
    struct buf *out = &call->line;
    if (call->msgpack) {
        out = &call->packed;
        json_to_msgpack(buf_str(&call->line), out);
    } else {
        buf_add_char(out, '\n');
    }
    if (last)
        http_stream_end(call->exchange, buf_str(out));
    else
        http_stream_write(call->exchange, buf_str(out));
    call->line.len = call->packed.len = 0;
}

/* As it came, if it is JSON, but on one line; otherwise as a string. */
static void put_body(struct buf *line, struct str body)
{
    struct str json = json_parse(body, NULL);
    if (!json.ptr) {
        json_put_str(line, "body", body.ptr ? body : STR(""));
        return;
    }
    size_t start = line->len;
    json_put_raw(line, "body", json);
    for (size_t i = start; i < line->len; i++)
        line->ptr[i] = line->ptr[i] == '\n' || line->ptr[i] == '\r' ? ' ' : line->ptr[i];
}

static void deliver(struct sample *sample, const struct delivery *delivery)
{
    struct item *item = CONTAINER_OF(sample->request, struct item, request);
    struct batch_call *call = item->call;
    const struct placement *placement = sample_placement(sample);
    int status = delivery->body.ptr ? delivery->status : 502; /* a stream that nobody asked for */
    struct buf *line = &call->line;
    json_open_object(line, NULL);
    json_put_int(line, "index", item - call->items);
    json_put_int(line, "sample", sample->index);
    json_put_int(line, "status", status);
    json_put_text(line, "replica", placement ? fleet_rank(call->daemon->fleet, placement->replica)->name : NULL);
    json_put_text(line, "version", placement ? placement->version : NULL);
    struct buf spans = {0};
    spans_describe(sample, 1, &spans);
    if (spans.len)
        json_put_raw(line, "version_spans", buf_str(&spans));
    buf_free(&spans);
    put_body(line, delivery->body);
    json_close_object(line);
    send_line(call, false);
    call->failed += status != 200;
    if (++call->delivered < call->samples)
        return;
    json_open_object(line, NULL);
    json_put_bool(line, "done", true);
    json_put_text(line, "wave", call->wave);
    json_put_int(line, "samples", (int64_t)call->samples);
    json_put_int(line, "failed", (int64_t)call->failed);
    json_close_object(line);
    send_line(call, true);
    batch_free(call);
}

static void ignore_frame(struct sample *sample, struct str frame)
{
    (void)sample, (void)frame;
}

static bool ignore_flush(struct sample *sample, struct str headers)
{
    (void)sample, (void)headers;
    return true;
}

/* Finds the members called `keys` in one pass, and refuses any other. */
static bool read_members(struct str object, const char *const *keys, struct str *values, struct error *error)
{
    if (json_type_of(object) != JSON_OBJECT)
        return FAIL(error, "it must be an object");
    for (struct str rest = json_members(object), key, value; json_next(&rest, &key, &value);) {
        size_t i = 0;
        while (keys[i] && !json_string_is(key, keys[i]))
            i++;
        if (keys[i]) {
            values[i] = json_given(value) ? value : STR_NONE;
            continue;
        }
        struct buf known = {0};
        for (i = 0; keys[i]; i++)
            buf_add_listed(&known, keys[i]);
        error_set(error, "unknown field %.*s; the fields are %s", STR_ARG(key), buf_text(&known));
        buf_free(&known);
        return false;
    }
    return true;
}

static bool read_name(struct str value, const char *field, char **name, struct error *error)
{
    if (!value.ptr)
        return true;
    free(*name);
    *name = json_type_of(value) == JSON_NUMBER ? str_dup(value) : json_string_dup(value);
    return request_check_name(str_from(*name)) ||
           FAIL(error, "the field %s must be a number, or a string of 1 to 256 bytes", field);
}

static bool read_count(struct str value, const char *field, uint32_t most, uint32_t *count, struct error *error)
{
    if (!value.ptr)
        return true;
    *count = json_count_or(value, 0);
    return (*count >= 1 && *count <= most) ||
           FAIL(error, "the field %s must be a whole number from 1 to %u", field, most);
}

static bool read_route(struct str value, int *route, struct error *error)
{
    char *path = json_string_dup(value);
    *route = value.ptr ? choice_find(route_path, str_from(path)) : *route;
    free(path);
    if (*route >= 0)
        return true;
    struct buf paths = {0};
    choice_list(route_path, &paths);
    error_set(error, "the field route must be one of %s", buf_text(&paths));
    buf_free(&paths);
    return false;
}

static bool read_exact(struct str value, struct item *item, struct error *error)
{
    if (json_type_of(value) != JSON_ARRAY)
        return read_count(value, "exact_tokens", INT32_MAX, &item->hints.exact_tokens, error);
    uint32_t count = 0, tokens;
    for (struct str rest = json_elements(value), entry; json_next(&rest, NULL, &entry); count++)
        if (!read_count(entry, "exact_tokens", INT32_MAX, &tokens, error))
            return false;
    item->hints.exact_list = value;
    return count == item->samples ||
           FAIL(error, "the field exact_tokens has %u entries for %u samples", count, item->samples);
}

static bool read_body(struct str value, int route, struct item *item, struct error *error)
{
    struct body *body = &item->request.body;
    if (!value.ptr)
        return FAIL(error, "the field body is missing");
    body_start(body, (enum route)route);
    if (!body_finish(body, value, error))
        return FAIL(error, "in its body, %s", error->text);
    if (body->streamed || body->batched || body->n > 1)
        return FAIL(error,
                    "its body must be one prompt, with no stream and no n: the field samples sets the group's size");
    if (!fleet_may_serve(item->call->daemon->fleet, body->route))
        return FAIL(error, "no engine in TAILGATE_ENGINES serves %s", route_path(route));
    return true;
}

static bool read_item(struct batch_call *call, struct str json, int route, struct item *item, struct error *error)
{
    static const char *const keys[] = {"body", "samples", "group", "predicted_tokens", "exact_tokens", "route", NULL};
    struct str values[COUNT_OF(keys)] = {0};
    *item = (struct item){.call = call, .samples = 1};
    if (!read_members(json, keys, values, error) ||
        !read_count(values[1], "samples", MAX_SAMPLES, &item->samples, error) ||
        !read_name(values[2], "group", &item->hints.group, error) ||
        !read_count(values[3], "predicted_tokens", INT32_MAX, &item->hints.predicted_tokens, error) ||
        !read_exact(values[4], item, error) || !read_route(values[5], &route, error) ||
        !read_body(values[0], route, item, error))
        return false;
    if (!request_check_hints(call->daemon, &item->hints, error))
        return FAIL(error, "%s, which here is the field %s", error->text,
                    call->daemon->sched->policy->needs == HINT_EXACT_TOKENS ? "exact_tokens" : "predicted_tokens");
    return (call->samples += item->samples) <= MAX_SAMPLES ||
           FAIL(error, "a wave holds at most %u samples", MAX_SAMPLES);
}

static bool read_wave(struct batch_call *call, struct error *error)
{
    static const char *const keys[] = {"requests", "wave", "route", NULL};
    struct str values[COUNT_OF(keys)] = {0}, root = json_parse(buf_str(&call->message.body), error);
    if (!root.ptr)
        return false;
    if (!read_members(root, keys, values, error))
        return FAIL(error, "the body: %s", error->text);
    struct hints headers = {0};
    bool named = hints_from_headers(&call->message, &headers, error);
    call->wave = headers.wave;
    free(headers.group);
    int route = -1;
    if (!named || !read_name(values[1], "wave", &call->wave, error) ||
        (values[2].ptr && !read_route(values[2], &route, error)))
        return false;

    size_t count = 0;
    struct str json;
    for (struct str rest = json_elements(values[0]); json_next(&rest, NULL, &json);)
        count++;
    if (!count || count > MAX_SAMPLES)
        return FAIL(error, "the field requests must be an array of 1 to %u items", MAX_SAMPLES);
    call->items = mem_zalloc(count * sizeof *call->items);
    for (struct str rest = json_elements(values[0]); json_next(&rest, NULL, &json);)
        if (!read_item(call, json, route, &call->items[call->item_count++], error))
            return FAIL(error, "requests[%zu]: %s", call->item_count - 1, error->text);
    return true;
}

static bool decode(struct batch_call *call, struct error *error)
{
    call->msgpack = route_is_msgpack(&call->message);
    if (!call->msgpack)
        return true;
    struct buf packed = buf_take(&call->message.body);
    bool decoded = msgpack_to_json(buf_str(&packed), &call->message.body, error);
    buf_free(&packed);
    return decoded;
}

static void submit(struct batch_call *call)
{
    struct waves *waves = &call->daemon->sched->waves;
    if (!call->wave) /* one call is one wave, whatever else is running */
        call->wave = mem_printf("%llu", (unsigned long long)waves->last_serial + 1);
    for (struct item *item = call->items; item < call->items + call->item_count; item++) {
        struct request *request = &item->request;
        request->daemon = call->daemon;
        request->message = &call->message;
        request->target = str_from(route_path((int)request->body.route));
        request->deliver = deliver;
        request->frame = ignore_frame;
        request->flush = ignore_flush;
        item->hints.wave = call->wave;
        request_submit(request, &item->hints, item->samples);
    }
}

void waves_route(void *arg, struct http_exchange *exchange)
{
    static const struct http_handler handler = {.gone = batch_free};
    struct daemon *daemon = arg;
    if (daemon_refuses_work(daemon, exchange))
        return;
    struct batch_call *call = mem_zalloc(sizeof *call);
    *call = (struct batch_call){.daemon = daemon, .exchange = exchange, .message = http_take_request(exchange)};
    struct error error;
    if (!decode(call, &error) || !read_wave(call, &error)) {
        http_reply_error(exchange, 400, "invalid_wave", "%s", error.text);
        batch_free(call);
        return;
    }
    http_accept(exchange, &handler, call);
    http_stream_begin(exchange, 200,
                      call->msgpack ? STR("Content-Type: application/vnd.msgpack\r\n")
                                    : STR("Content-Type: application/x-ndjson\r\n"));
    http_stream_write(exchange, STR(""));
    submit(call);
}
