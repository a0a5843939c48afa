/* Stands in for net/http_client.c. It keeps a pool as that does, since a dropped connection is how a restart shows. */
#include "tests/faults/wire.h"

#include "base/json/json.h"
#include "tests/faults/faults.h"
#include "tests/faults/host.h"

#include <stdio.h>
#include <stdlib.h>

#define IDLE_NS (3 * SECOND)
#define STALE_NS SECOND
#define POOL_SIZE 64

struct http_origin {
    struct node *node;
    struct list calls;
    uint64_t idle_since_ns[POOL_SIZE];
    size_t idle;
    uint32_t process; /* The idle connections lead to this start of the node. */
    void (*dropped)(void *arg), *dropped_arg;
};

static struct http_origin *origins[MAX_NODES];
static struct list all_calls;

/* Most calls are probes. Nothing refers to one that went well, so the next call takes its memory. */
static struct http_call *spare;

/* Now and then one message overtakes another. */
static uint64_t latency(void)
{
    return random_between(MILLISECOND / 10, one_in(20) ? 20 * MILLISECOND : MILLISECOND);
}

struct http_origin *http_origin_new(struct event_base *base, const struct http_url *url)
{
    (void)base;
    struct http_origin *origin = origins[url->endpoint.port - FIRST_PORT] = mem_zalloc(sizeof *origin);
    origin->node = &nodes[url->endpoint.port - FIRST_PORT];
    return origin;
}

static void hang_up(struct http_call *call)
{
    list_remove(&call->origin->calls, &call->origin_link);
    timer_stop(&call->deadline);
    call->handler = NULL;
    if (call->tokens_left)
        later(latency(), nodes_poke, NULL);
}

void http_origin_free(struct http_origin *origin)
{
    LIST_FOR_EACH (call, &origin->calls, struct http_call, origin_link)
        hang_up(call);
    origins[origin->node->index] = NULL;
    free(origin);
}

void http_origin_watch(struct http_origin *origin, void (*dropped)(void *arg), void *arg)
{
    origin->dropped = dropped;
    origin->dropped_arg = arg;
}

bool http_origin_is_loopback(const struct http_origin *origin)
{
    (void)origin;
    return true;
}

static bool has_idle(struct http_origin *origin)
{
    if (origin->idle && origin->idle_since_ns[origin->idle - 1] + IDLE_NS < world.now_ns)
        origin->idle = 0;
    return origin->idle > 0;
}

static void end(struct http_call *call, enum http_outcome outcome, const char *problem)
{
    const struct http_call_handler *handler = call->handler;
    if (!handler)
        return;
    if (problem)
        note("node %zu %s: %s", call->node->index, call->name, problem);
    hang_up(call);
    handler->done(
        call->arg,
        &(struct http_result){.outcome = outcome, .problem = problem, .reply = &call->reply, .retried = call->retried});
    http_message_free(&call->reply);
}

static void on_arrival(void *arg);

static void choose_fault(struct http_call *call)
{
    call->fault = faults_for_call(call);
    bool silent = call->fault >= CALL_SWALLOWED && call->fault <= CALL_SILENCE && call->deadline.due_ns;
    if (call->fault) /* The daemon may not learn of it before the deadline. */
        trouble_for(silent ? MIN(call->deadline.due_ns - world.now_ns, PHASE_TIMEOUT_NS) : 50 * MILLISECOND);
    call->node->missed_wake |= call->fault && (strstr(call->name, "wake_up") || strstr(call->name, "resume_memory"));
    if (silent)
        world.unanswered_until_ns = MAX(world.unanswered_until_ns, call->deadline.due_ns);
}

/* The call goes out again on a new connection, and the node takes it for a new one. */
static void retry(struct http_call *call)
{
    note("node %zu %s: the connection was stale, so it is sent again", call->node->index, call->name);
    call->retried = true;
    call->reused_ns = call->ready_ns = 0;
    call->process = call->prompts = call->made = call->sent = 0;
    call->group = NULL;
    if (!world.killed)
        choose_fault(call);
    later(latency(), on_arrival, call);
}

static void on_broken(void *arg)
{
    struct http_call *call = arg;
    if (!call->handler || !call->process)
        return;
    struct http_origin *origin = call->origin;
    bool stale =
        call->reused_ns && !call->delivery_due && !call->reply.status && world.now_ns - call->reused_ns < STALE_NS;
    if (stale)
        origin->idle = 0;
    if (stale && call->retry_stale)
        retry(call);
    else
        end(call, stale ? HTTP_STALE : HTTP_BROKEN, "the connection broke");
    if (stale)
        origin->dropped(origin->dropped_arg);
}

static void on_deadline(void *arg)
{
    struct http_call *call = arg;
    if (!call->body.len)
        call->node->unwatched_ns = world.now_ns;
    end(call, HTTP_TIMED_OUT, "timed out");
}

static void on_pool_closed(void *arg)
{
    const struct node *node = arg;
    struct http_origin *origin = origins[node->index];
    if (origin && has_idle(origin) && (!node->up || origin->process != node->process)) {
        origin->idle = 0;
        origin->dropped(origin->dropped_arg);
    }
}

static void on_delivery(void *arg)
{
    static const char stream_head[] = "\0content-type\0text/event-stream";
    struct http_call *call = arg;
    call->delivery_due = false;
    if (call->handler && !call->reply.status) {
        call->reply = (struct http_message){.status = call->status, .keep_alive = true};
        buf_add(&call->reply.head, stream_head, call->streamed ? sizeof stream_head : 1);
        if (call->handler->head)
            call->handler->head(call->arg, &call->reply);
    }
    buf_add_str(&call->reply.body, buf_str(&call->in_transit));
    call->in_transit.len = 0;
    if (call->handler && call->handler->data)
        call->handler->data(call->arg, &call->reply.body);
    if (!call->handler || !call->whole)
        return;
    struct http_origin *origin = call->origin;
    origin->idle = has_idle(origin) && origin->process == call->process ? MIN(origin->idle, POOL_SIZE - 1) : 0;
    origin->idle_since_ns[origin->idle++] = world.now_ns;
    origin->process = call->process;
    if (!call->node->up)
        later(0, on_pool_closed, call->node);
    end(call, HTTP_REPLIED, NULL);
    if (!call->body.len && !call->fault && !call->retried && call->node->up && call->process == call->node->process)
        spare = call;
}

void wire_send(struct http_call *call, int status, struct str data, bool last)
{
    if (last && (call->body.len || status != 200))
        note("node %zu %s answers %d %.*s", call->node->index, call->name, status,
             (int)MIN(strcspn(data.ptr, "\n"), data.len), data.ptr);
    if (last && call->fault == CALL_RESTART_AFTER && !world.calm)
        later(trouble_for(random_below(one_in(2) ? 2 * MILLISECOND : PHASE_TIMEOUT_NS)), node_restart, call->node);
    if (last && call->fault == CALL_REPLY_LOST)
        later(latency(), on_broken, call);
    if (last && (call->fault == CALL_REPLY_LOST || call->fault == CALL_SILENCE))
        return;
    call->status = status;
    call->whole = last;
    buf_add_str(&call->in_transit, data);
    if (!call->delivery_due) /* The frames of a stream are never overtaken by a whole sync. */
        later(call->streamed ? MILLISECOND / 10 : latency(), on_delivery, call);
    call->delivery_due = true;
}

void wire_reply(struct http_call *call, int status, const char *text)
{
    wire_send(call, status, str_from(text), true);
}

void wire_close_all(struct node *node)
{
    if (!origins[node->index])
        return;
    later(latency(), on_pool_closed, node);
    LIST_FOR_EACH (call, &origins[node->index]->calls, struct http_call, origin_link)
        if (call->process && !call->whole)
            later(latency(), on_broken, call);
}

static void on_arrival(void *arg)
{
    struct http_call *call = arg;
    const struct node *node = call->node;
    if (call->process && (!node->up || call->process != node->process)) {
        on_broken(call);
    } else if (!node->up) {
        end(call, HTTP_PORT_CLOSED, "connection refused");
    } else {
        call->process = node->process;
        node_receive(call);
    }
}

static void read_request(struct http_call *call, const struct http_request *request)
{
    buf_add_str(&call->target, request->target);
    for (size_t i = 0; i < request->body_parts; i++)
        buf_add_str(&call->body, request->body[i]);
    call->json = call->body.len ? json_parse(buf_str(&call->body), NULL) : STR_NONE;
    if (call->body.len && !call->json.ptr)
        violation("the daemon sent bad JSON: %s", buf_text(&call->body));
    struct str target = request->target, name = STR_NONE;
    str_next(&target, '?', &name);
    struct str method = str_is(name, "/collective_rpc") ? json_get(call->json, "method") : STR_NONE;
    name = method.ptr ? str_slice(method, 1, method.len - 1) : name;
    memcpy(call->name, name.ptr, MIN(name.len, sizeof call->name - 1));
    for (struct str rest = request->headers, line; call->body.len && str_next(&rest, '\n', &line);)
        if (str_skip(&line, "X-Request-Id: "))
            snprintf(call->id, sizeof call->id, "\"cmpl-%.*s-0\"", (int)str_trim(line).len, line.ptr);
}

static struct http_call *new_call(void)
{
    struct http_call *call = spare ? spare : mem_zalloc(sizeof *call);
    if (spare) {
        call->target.len = 0;
        *call = (struct http_call){.link = call->link, .in_transit = call->in_transit, .target = call->target};
    } else {
        list_append(&all_calls, &call->link);
    }
    spare = NULL;
    return call;
}

struct http_call *http_call_start(struct http_origin *origin, const struct http_request *request,
                                  const struct http_call_handler *handler, void *arg)
{
    struct http_call *call = new_call();
    call->origin = origin;
    call->handler = handler;
    call->arg = arg;
    call->node = origin->node;
    list_append(&origin->calls, &call->origin_link);
    timer_init(&call->deadline, NULL, on_deadline, call);
    if (world.killed)
        return call;
    read_request(call, request);
    call->route = node_route_of(call);
    call->retry_stale = request->retry_stale;
    if (request->timeout_ns)
        timer_after(&call->deadline, request->timeout_ns);
    else if (!call->route || call->route->serve != node_generate)
        violation("%s was called with no deadline", call->name);
    choose_fault(call);
    if (!request->fresh && has_idle(origin)) {
        origin->idle--;
        call->process = origin->process;
        call->reused_ns = world.now_ns;
    }
    later(latency(), on_arrival, call);
    return call;
}

void http_call_cancel(struct http_call **call)
{
    if (*call)
        hang_up(*call);
    *call = NULL;
}

void http_call_set_paused(struct http_call *call, bool paused)
{
    (void)call, (void)paused;
}

void wire_reset(void)
{
    LIST_FOR_EACH (call, &all_calls, struct http_call, link) {
        struct buf *owned[] = {&call->in_transit, &call->target, &call->body};
        for (size_t i = 0; i < COUNT_OF(owned); i++)
            buf_free(owned[i]);
        http_message_free(&call->reply);
        free(call);
    }
    all_calls = (struct list){0};
    spare = NULL;
}
