/*
 * Pushes back on senders when descriptors or memory run short, and ends those that are slow or idle. While either is
 * short, a generation waits, unread, and TCP holds its sender. An admin call cannot wait, since generations
 * may be waiting for it, so its body goes to disk instead.
 */
#include "base/log.h"
#include "net/http_exchange.h"
#include "net/limits.h"
#include "net/listener.h"
#include "net/overflow.h"

#define REQUEST_BYTES (3 * KIB)          /* A request takes this much beyond its head and body. */
#define LEAST_BYTES_PER_SECOND (4 * KIB) /* A sender must keep this up once the read timeout has passed. */
#define RETRY_NS (2 * MILLISECOND)
#define WARN_EVERY_NS (60 * SECOND)
#define TAKEN_PER_TURN 256

static void warn(struct http_server *server, const char *what)
{
    if (server->warned_ns && server->swept_ns < server->warned_ns + WARN_EVERY_NS)
        return;
    server->warned_ns = server->swept_ns;
    log_warn("new requests wait, unread, for %s", what);
}

bool intake_is_crowded(const struct http_server *server)
{
    return overflow_count(server->overflow) > 0;
}

/* What its request will hold by the time that it is whole, as far as that is known. */
static uint64_t bytes_of(const struct http_exchange *exchange)
{
    const struct http_reader *reader = &exchange->reader;
    return REQUEST_BYTES + reader->message.head.len +
           MAX(reader->message.body.cap, reader->message.body.len + reader->body_left);
}

static uint64_t bytes_wanted(const struct http_exchange *exchange)
{
    uint64_t bytes = bytes_of(exchange), charged = exchange->reader.message.charge;
    return bytes > charged ? bytes - charged : 0;
}

/* With no room on disk either, one large body at a time may exceed the budget. */
static void count_admin_request(struct http_exchange *exchange)
{
    struct http_server *server = exchange->server;
    struct http_message *request = &exchange->reader.message;
    if (exchange->state != READING) {
        spool_restore(&exchange->spool, &request->body);
        http_message_charge(request, &usage.buffer_bytes, request->head.len + request->body.len);
        server->oversize = server->oversize == exchange ? NULL : server->oversize;
        return;
    }
    spool_settle(&exchange->spool, &request->body);
    exchange->reader.set_aside = exchange->spool.front.len;
    if (exchange->reader.set_aside <= HTTP_READ_BYTES || !memory_is_exhausted())
        return;
    if (!server->oversize)
        server->oversize = exchange;
    if (server->oversize != exchange)
        exchange_refuse(exchange, 503, "no_room",
                        "neither TAILGATE_MAX_MEMORY nor the disk has room for this body while another is arriving");
}

/* A body that is paid for is read to its end. Until then, only the bytes that have come are counted. */
void intake_count_request(struct http_exchange *exchange)
{
    struct http_message *request = &exchange->reader.message;
    if (!exchange->bulk) {
        count_admin_request(exchange);
        return;
    }
    uint64_t wanted = bytes_wanted(exchange), left = exchange->reader.body_left;
    bool paid = exchange->let_in || !left || memory_is_left(wanted);
    http_message_charge(request, &usage.request_bytes, paid ? wanted : wanted - MIN(wanted, left));
    if (paid && left) {
        exchange->let_in = true;
        buf_reserve(&request->body, left); /* It is reserved at once, so that it is never copied. */
    }
}

void intake_count_reply(struct http_exchange *exchange)
{
    uint64_t queued = conn_queued(&exchange->conn);
    usage.unread_bytes += queued - exchange->unread_bytes;
    exchange->unread_bytes = queued;
}

bool intake_holds_back(struct http_exchange *exchange)
{
    struct http_server *server = exchange->server;
    exchange->heard_ns = server->swept_ns;
    if (!exchange->reader.begun)
        exchange->began_ns = server->swept_ns;
    if (exchange->state != READING || exchange->let_in ||
        (!server->waiting.count && memory_is_left(bytes_wanted(exchange))))
        return false;
    if (exchange->reader.begun ? !exchange->bulk : peek_arrival(exchange->conn.fd) != ARRIVAL_BULK)
        return false;
    warn(server, "memory: see TAILGATE_MAX_MEMORY");
    exchange->waits = true;
    usage.waiting_requests++;
    list_append(&server->waiting, &exchange->waiting_link);
    conn_set_reading(&exchange->conn, false);
    if (!server->retry.due_ns)
        timer_after(&server->retry, RETRY_NS);
    return true;
}

static void stop_waiting(struct http_exchange *exchange)
{
    if (!exchange->waits)
        return;
    exchange->waits = false;
    usage.waiting_requests--;
    exchange->began_ns = exchange->heard_ns = exchange->server->swept_ns;
    list_remove(&exchange->server->waiting, &exchange->waiting_link);
    conn_set_reading(&exchange->conn, !exchange->paused);
}

void intake_forget(struct http_exchange *exchange)
{
    stop_waiting(exchange);
    spool_free(&exchange->spool);
    if (exchange->server->oversize == exchange)
        exchange->server->oversize = NULL;
    exchange->bulk = exchange->let_in = false;
    exchange->answered = true;
    exchange->heard_ns = exchange->server->swept_ns;
}

static bool only_waiters_hold_memory(const struct http_server *server)
{
    uint64_t held = 0;
    LIST_FOR_EACH (exchange, &server->waiting, struct http_exchange, waiting_link)
        held += exchange->reader.message.charge;
    return held >= usage.request_bytes && !memory_awaits_readers();
}

/* A request that is larger than the whole budget is let in when nothing else could free any memory. */
static void let_waiters_in(struct http_server *server)
{
    for (int i = 0; i < TAKEN_PER_TURN && server->waiting.count; i++) {
        struct http_exchange *first = LIST_FIRST_OF(&server->waiting, struct http_exchange, waiting_link);
        bool fits = memory_is_left(bytes_wanted(first) + (first->reader.body_left ? 0 : HTTP_READ_BYTES));
        if (!fits && !only_waiters_hold_memory(server))
            return;
        stop_waiting(first);
        first->let_in = first->reader.begun && (!fits || first->reader.body_left);
        intake_count_request(first);
        exchange_read(first);
    }
}

static bool has_room(const struct http_server *server)
{
    return server->exchanges.count < usage.most_clients && usage.sockets < usage.most_bulk_sockets;
}

static void on_retry(void *arg)
{
    struct http_server *server = arg;
    let_waiters_in(server);
    for (int i = 0, fd; i < TAKEN_PER_TURN && has_room(server) && (fd = overflow_take(server->overflow)) >= 0; i++)
        exchange_new(server, fd);
    if (server->waiting.count || intake_is_crowded(server))
        timer_after(&server->retry, RETRY_NS);
}

static bool on_accepted(void *arg, int fd)
{
    struct http_server *server = arg;
    if (has_room(server) && !intake_is_crowded(server)) {
        exchange_new(server, fd);
        return true;
    }
    warn(server, "descriptors: raise the hard limit, as with `ulimit -n`");
    if (!server->retry.due_ns)
        timer_after(&server->retry, RETRY_NS);
    return overflow_add(server->overflow, fd);
}

static void on_urgent(void *server, int fd)
{
    exchange_new(server, fd);
}

static void on_room(void *arg)
{
    const struct http_server *server = arg;
    if (server->listener)
        listener_resume(server->listener);
}

static uint64_t sweep_period(void)
{
    uint64_t period_ns = 4 * SECOND;
    keep_earlier(&period_ns, usage.limits.read_timeout_ns);
    keep_earlier(&period_ns, usage.limits.idle_timeout_ns);
    return period_ns / 4;
}

/* The coarse clock may be one period behind. */
static bool has_passed(const struct http_server *server, uint64_t since_ns, uint64_t span_ns)
{
    return span_ns && server->swept_ns > since_ns + span_ns + sweep_period();
}

/* A client that stops reading holds memory, and an engine's slot too if its reply is a stream. */
static bool has_stopped_reading(struct http_exchange *exchange)
{
    if (exchange->conn.progressed || !conn_queued(&exchange->conn))
        exchange->read_ns = exchange->server->swept_ns;
    exchange->conn.progressed = false;
    return has_passed(exchange->server, exchange->read_ns, usage.limits.idle_timeout_ns);
}

static void on_sweep(void *arg)
{
    struct http_server *server = arg;
    server->swept_ns += sweep_period(); /* A loop that was held up has not been listening. */
    timer_after(&server->sweep, sweep_period());
    overflow_look_again(server->overflow);
    uint64_t read_ns = usage.limits.read_timeout_ns;
    LIST_FOR_EACH (exchange, &server->exchanges, struct http_exchange, link) {
        intake_count_reply(exchange);
        if (has_stopped_reading(exchange)) {
            exchange_free(exchange);
            continue;
        }
        if (exchange->state != READING || exchange->waits)
            continue;
        uint64_t idle_ns = exchange->answered && intake_is_crowded(server) ? 1 : usage.limits.idle_timeout_ns;
        uint64_t earned_ns =
            (exchange->reader.set_aside + exchange->reader.message.body.len) / LEAST_BYTES_PER_SECOND * SECOND;
        if (!exchange->reader.begun && has_passed(server, exchange->heard_ns, idle_ns))
            exchange_free(exchange);
        else if (exchange->reader.begun && (has_passed(server, exchange->heard_ns, read_ns) ||
                                            has_passed(server, exchange->began_ns + earned_ns, read_ns)))
            exchange_refuse(exchange, 408, "request_timeout",
                            "the request did not arrive in time: see TAILGATE_READ_TIMEOUT");
    }
}

bool intake_start(struct http_server *server, struct endpoint *endpoint, struct error *error)
{
    static const struct overflow_events events = {on_urgent, on_room};
    server->listener = listener_new(server->base, endpoint, on_accepted, server, error);
    if (!server->listener)
        return false;
    server->overflow = overflow_new(server->base, &events, server);
    server->swept_ns = clock_now();
    timer_init(&server->sweep, server->base, on_sweep, server);
    timer_init(&server->retry, server->base, on_retry, server);
    timer_after(&server->sweep, sweep_period());
    return true;
}

void intake_stop(struct http_server *server)
{
    listener_free(server->listener);
    server->listener = NULL;
    timer_stop(&server->sweep);
    timer_stop(&server->retry);
    LIST_FOR_EACH (exchange, &server->exchanges, struct http_exchange, link)
        exchange_free(exchange);
    overflow_free(server->overflow);
}
