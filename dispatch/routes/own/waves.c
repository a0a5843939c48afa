/*
 * POST /tailgate/v1/waves: a whole wave in one call. Every item is checked before any is submitted, and all are
 * submitted before any is placed. A large wave enters the scheduler in slices, and leaves it so if its client does.
 * Only a wave that the memory budget cannot hold is submitted bit by bit, each item as an earlier one ends.
 */
#include "base/json/write.h"
#include "dispatch/request/spans.h"
#include "dispatch/routes/own/wave_request.h"
#include "dispatch/routes/pool_choice.h"
#include "dispatch/routes/route.h"
#include "net/limits.h"
#include "trace/transcode.h"

#include <stdlib.h>

#define LARGE_BODY_BYTES (256 * KIB)
#define KEPT_LINE_BYTES (64 * KIB)

struct wave_call {
    struct daemon *daemon;
    struct http_exchange *exchange; /* It is NULL once the client has left. */
    struct wave_request *wave;      /* It belongs to the task that reads it, while there is one. */
    struct task *reading;
    struct entrant entrant;
    struct pool_waiter waiter;

    struct timer slice;
    size_t submitted, released; /* These count slots. */
    struct ticket ticket;       /* If some items have no slot yet, all count as having arrived together. */
    bool aborted;               /* A trainer has aborted those items. */
    bool holds_placing;
    uint64_t delivered, failed;
    struct buf line, packed;
};

static void hold_placing(struct wave_call *call, bool hold)
{
    call->daemon->submitting += (uint32_t)hold - call->holds_placing;
    call->holds_placing = hold;
    daemon_poke(call->daemon);
}

static void wave_call_free(struct wave_call *call)
{
    hold_placing(call, false);
    admission_leave(&call->daemon->admission, &call->entrant);
    pools_stop_waiting(call->daemon->pools, &call->waiter);
    timer_stop(&call->slice);
    if (call->reading)
        task_cancel(&call->reading);
    else
        wave_request_free(call->wave);
    buf_free(&call->line);
    buf_free(&call->packed);
    free(call);
}

static void clear(struct buf *line)
{
    line->len = 0;
    if (line->cap > KEPT_LINE_BYTES)
        buf_free(line);
}

/* Results are finished work, so a slow reader only queues them. */
static void send_line(struct wave_call *call, bool last)
{
    struct buf *out = &call->line;
    if (call->wave->msgpack) {
        out = &call->packed;
        buf_reserve(out, call->line.len);
        json_to_msgpack(buf_str(&call->line), out);
        clear(&call->line);
    } else {
        buf_add_char(out, '\n');
    }
    if (last)
        http_stream_end(call->exchange, buf_str(out));
    else
        http_stream_write(call->exchange, buf_str(out));
    clear(out);
}

/* Puts a body that is JSON as it came, but on one line, and any other as a string. */
static void put_body(struct buf *line, struct str body)
{
    struct str json = json_parse(body, NULL);
    if (!json.ptr) {
        json_put_str(line, "body", body.ptr ? body : STR(""));
        return;
    }
    size_t start = line->len;
    buf_reserve(line, json.len + 16); /* The line's end must not make it grow again. */
    json_put_raw(line, "body", json);
    bool one_line = !memchr(json.ptr, '\n', json.len) && !memchr(json.ptr, '\r', json.len);
    for (size_t i = start; !one_line && i < line->len; i++)
        line->ptr[i] = line->ptr[i] == '\n' || line->ptr[i] == '\r' ? ' ' : line->ptr[i];
}

static uint32_t slots_of(const struct wave_request *wave, const struct wave_item *item)
{
    return request_slots(item->samples, wave->samples);
}

static void deliver(struct sample *sample, const struct delivery *delivery);

static void ignore_frame(struct sample *sample, struct str frame)
{
    (void)sample, (void)frame;
}

static bool ignore_flush(struct sample *sample, struct str headers)
{
    (void)sample, (void)headers;
    return true;
}

static void submit(struct wave_call *call, struct wave_item *item)
{
    struct request *request = &item->request;
    request->daemon = call->daemon;
    request->message = &call->wave->message;
    request->path = route_path((int)request->body.route);
    request->target = str_from(request->path);
    request->deliver = deliver;
    request->frame = ignore_frame;
    request->flush = ignore_flush;
    request->ticket = call->ticket;
    request->aborts_unfed = call->aborted;
    call->ticket.serial += call->ticket.serial ? item->samples : 0;
    item->call = call;
    item->hints.wave = call->wave->name;
    request_submit(request, &item->hints, item->samples, slots_of(call->wave, item));
}

static void end_item(struct wave_call *call, struct wave_item *item)
{
    call->aborted |= call->ticket.serial && item->request.aborts_unfed;
    request_release(&item->request);
    if (wave_request_reuse_slot(call->wave, item))
        submit(call, item);
    else
        admission_give_back(&call->daemon->admission, &call->entrant, slots_of(call->wave, item) * SAMPLE_BYTES);
}

static void deliver(struct sample *sample, const struct delivery *delivery)
{
    struct wave_item *item = CONTAINER_OF(sample->request, struct wave_item, request);
    struct wave_call *call = item->call;
    if (!call->exchange)
        return;
    const struct placement *placement = sample_placement(sample);
    int status = delivery->body.ptr ? delivery->status : 502; /* Nobody asked for a stream. */
    struct buf *line = &call->line;
    json_open_object(line, NULL);
    json_put_int(line, "index", item->index);
    json_put_int(line, "sample", sample->index);
    json_put_int(line, "status", status);
    json_put_text(line, "replica", placement ? fleet_rank(call->daemon->fleet, placement->replica)->name : NULL);
    json_put_text(line, "version", spans_last_version(sample, 1));
    struct buf spans = {0};
    spans_describe(sample, 1, &spans);
    if (spans.len)
        json_put_raw(line, "version_spans", buf_str(&spans));
    buf_free(&spans);
    put_body(line, delivery->body);
    delivery_free_body(delivery);
    json_close_object(line);
    send_line(call, false);
    call->failed += status != 200;
    if (!item->request.live)
        end_item(call, item);
    if (++call->delivered < call->wave->samples)
        return;
    json_open_object(line, NULL);
    json_put_bool(line, "done", true);
    json_put_text(line, "wave", call->wave->name);
    json_put_int(line, "samples", (int64_t)call->wave->samples);
    json_put_int(line, "failed", (int64_t)call->failed);
    json_close_object(line);
    send_line(call, true);
    wave_call_free(call);
}

/* A daemon that is stopping may have no further turn of its loop. */
static bool has_time(const struct wave_call *call, uint64_t began_ns)
{
    return call->daemon->stage != SERVING || clock_now() < began_ns + SLICE_NS;
}

static void take_slice(void *arg)
{
    struct wave_call *call = arg;
    struct wave_request *wave = call->wave;
    uint64_t began_ns = clock_now();
    while (call->exchange && call->submitted < wave->slots && (!call->submitted || has_time(call, began_ns)))
        submit(call, &wave->items[call->submitted++]);
    while (!call->exchange && call->released < call->submitted && has_time(call, began_ns))
        request_release(&wave->items[call->released++].request);
    bool more = call->exchange ? call->submitted < wave->slots : call->released < call->submitted;
    hold_placing(call, more);
    if (more)
        timer_after(&call->slice, 0);
    else if (call->exchange)
        http_stream_write(call->exchange, STR(""));
    else
        wave_call_free(call);
}

static void on_gone(void *arg)
{
    struct wave_call *call = arg;
    call->exchange = NULL;
    if (!call->submitted)
        wave_call_free(call);
    else
        take_slice(call);
}

static void begin(struct entrant *entrant)
{
    struct wave_call *call = CONTAINER_OF(entrant, struct wave_call, entrant);
    struct wave_request *wave = call->wave;
    if (daemon_refuses_work(call->daemon, call->exchange)) {
        wave_call_free(call);
        return;
    }
    if (!wave->name) /* One call is one wave, whatever else is running. */
        wave->name = mem_printf("%llu", (unsigned long long)call->daemon->sched->waves.last_serial + 1);
    if (wave->slots < wave->item_count)
        call->ticket = sched_take_tickets(call->daemon->sched, (uint32_t)wave->samples);
    http_stream_begin(call->exchange, 200,
                      wave->msgpack ? STR("Content-Type: application/vnd.msgpack\r\n")
                                    : STR("Content-Type: application/x-ndjson\r\n"));
    take_slice(call);
}

/* What the decoded wave and its samples take, beyond what was counted for the body as it came. */
static uint64_t unfolded_bytes(const struct wave_request *wave)
{
    const struct http_message *message = &wave->message;
    uint64_t samples =
        MIN(wave->samples, request_slots((uint32_t)wave->samples, wave->samples) + LEAST_SLOTS * wave->slots);
    return message->body.len - MIN(message->body.len, message->charge) + wave->slots * ITEM_BYTES +
           (wave->item_count - wave->slots) * sizeof(struct group) + samples * SAMPLE_BYTES;
}

/* A wave is one scheduler's, so all its items must be for one pool. Returns NULL if it has answered, or must wait. */
static struct daemon *pool_of(const struct wave_call *call, bool *waits)
{
    const struct pools *pools = call->daemon->pools;
    const struct wave_request *wave = call->wave;
    struct daemon *chosen = NULL;
    for (size_t i = 0; i < MAX(wave->models.count, 1); i++) {
        char *name = pool_choice_asked(&wave->message, wave->models.count ? wave->models.items[i] : STR_NONE);
        struct daemon *pool = pool_for_generation(pools, name);
        bool is_known = name && pools_find(pools, str_from(name));
        /* A wave that has begun is not moved, so it first lets the engines that are being asked answer. */
        *waits = (!is_known && pools_await_engine(pools, SECOND, false)) ||
                 ((!pool || !pool_name(pool)) && pool_may_appear(pools, name));
        if (!pool && !*waits)
            pool_choice_refuse(pools, call->exchange, name);
        free(name);
        if (!pool || *waits)
            return NULL;
        if (chosen && chosen != pool) {
            http_reply_error(call->exchange, 400, "invalid_wave",
                             "its items are for both %s and %s: send a wave for each model", pool_name(chosen),
                             pool_name(pool));
            return NULL;
        }
        chosen = pool;
    }
    return chosen;
}

static void find_pool(struct pool_waiter *waiter)
{
    struct wave_call *call = CONTAINER_OF(waiter, struct wave_call, waiter);
    bool waits = false;
    struct daemon *pool = pool_of(call, &waits);
    if (waits) {
        admission_leave(&call->daemon->admission, &call->entrant); /* Other waves must not wait for its engine. */
        daemon_poke(call->daemon);
        pools_wait(call->daemon->pools, waiter, find_pool);
    } else if (!pool) {
        wave_call_free(call);
    } else {
        daemon_poke(call->daemon); /* The next wave may be decoded now. */
        admission_leave(&call->daemon->admission, &call->entrant);
        call->daemon = pool;
        call->entrant.enter = begin;
        admission_ask_again(&pool->admission, &call->entrant, unfolded_bytes(call->wave));
        daemon_poke(pool);
    }
}

static void on_read(void *owner, void *arg)
{
    struct wave_call *call = owner;
    struct wave_request *wave = arg;
    if (!wave->sound) {
        http_reply_error(call->exchange, 400, "invalid_wave", "%s", wave->error.text);
        wave_call_free(call);
        return;
    }
    find_pool(&call->waiter);
}

static void decode(struct entrant *entrant)
{
    static const struct task_type type = {wave_request_read, on_read, wave_request_free, .done_keeps_job = true};
    struct wave_call *call = CONTAINER_OF(entrant, struct wave_call, entrant);
    if (call->wave->message.body.len > LARGE_BODY_BYTES) {
        task_start(&call->reading, call->daemon->wave_worker, &type, call->wave, call);
        return;
    }
    wave_request_read(call->wave);
    on_read(call, call->wave);
}

static void waves_route(struct daemon *daemon, struct http_exchange *exchange)
{
    static const struct http_handler handler = {.gone = on_gone};
    struct wave_request *wave = mem_zalloc(sizeof *wave);
    *wave = (struct wave_request){.policy = daemon->sched->policy, .message = http_take_request(exchange)};
    wave->most_slots =
        usage.limits.max_memory ? usage.limits.max_memory / 2 / (ITEM_BYTES + LEAST_SLOTS * SAMPLE_BYTES) : SIZE_MAX;
    FOR_EACH_POOL (pool, daemon->pools)
        for (int route = 0; route < LANE_COUNT && (pool == daemon || pool_is_in_use(pool)); route++)
            wave->served_routes |= (uint32_t)fleet_may_serve(pool->fleet, (enum route)route) << route;
    struct wave_call *call = mem_zalloc(sizeof *call);
    *call = (struct wave_call){.daemon = daemon, .exchange = exchange, .wave = wave};
    call->entrant = (struct entrant){.enter = decode, .bytes = wave->message.body.len, .unsized = true};
    timer_init(&call->slice, daemon->base, take_slice, call);
    http_accept(exchange, &handler, call);
    admission_ask(&daemon->admission, &call->entrant);
}

const struct route_entry waves_routes[] = {{"POST", "/tailgate/v1/waves", .serve = waves_route}, {0}};
