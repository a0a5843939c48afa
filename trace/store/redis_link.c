/* hiredis 0.14 has no timeouts and resolves names by blocking, so deadlines and lookups are done here. */
#include "trace/store/redis_link.h"

#include "base/backoff.h"

#include <hiredis/adapters/libevent.h>
#include <netdb.h>

#define SILENCE_NS (15 * SECOND)
#define FIRST_BACKOFF_NS (100 * MILLISECOND)
#define LAST_BACKOFF_NS (5 * SECOND)

static void went_down(struct redis_link *link, const char *problem)
{
    link->context = NULL;
    link->up = false;
    link->unanswered = 0;
    if (link->closing)
        return;
    struct error error;
    redis_explain(&link->options->redis, *link->failure.text ? link->failure.text : problem, &error);
    link->failure.text[0] = '\0';
    link->backoff_ns = backoff_next(link->backoff_ns, FIRST_BACKOFF_NS, LAST_BACKOFF_NS);
    timer_after(&link->timer, link->backoff_ns);
    link->events->down(link->arg, error.text);
}

/* hiredis frees the context after a disconnection, and after a connect that failed. */
static void on_disconnect(const redisAsyncContext *context, int status)
{
    (void)status;
    struct redis_link *link = context->data;
    if (link->context == context)
        went_down(link, context->err ? context->errstr : "the connection closed");
}

static void on_connect(const redisAsyncContext *context, int status)
{
    if (status != REDIS_OK)
        on_disconnect(context, status);
}

static void drop_context(struct redis_link *link)
{
    redisAsyncContext *context = link->context;
    went_down(link, "no reply in time");
    redisAsyncFree(context);
}

void redis_link_fail(struct redis_link *link, const char *problem)
{
    link->up = false;
    error_set(&link->failure, "%s", problem);
    timer_soon(&link->timer);
}

static void greet(struct redis_link *link)
{
    struct buf command = {0};
    if (redis_greeting(link->options, link->greeting_step++, &command)) {
        redis_link_send(link, buf_str(&command));
    } else {
        link->up = true;
        link->events->up(link->arg);
    }
    buf_free(&command);
}

static void on_reply(redisAsyncContext *context, void *reply, void *arg)
{
    struct redis_link *link = arg;
    if (!reply || link->context != context || *link->failure.text)
        return;
    link->unanswered--;
    link->heard = true;
    struct error error;
    if (link->up) {
        if (!redis_is_unfit(reply))
            link->backoff_ns = 0;
        link->events->reply(link->arg, reply);
    } else if (redis_check_greeting(link->options, reply, &error)) {
        greet(link);
    } else {
        redis_link_fail(link, error.text);
    }
}

void redis_link_send(struct redis_link *link, struct str command)
{
    if (link->unanswered++ == 0) {
        link->heard = false;
        timer_after(&link->timer, SILENCE_NS);
    }
    redisAsyncFormattedCommand(link->context, on_reply, link, command.ptr, command.len);
}

static void attach(struct redis_link *link, redisAsyncContext *context)
{
    if (!context || context->err) {
        went_down(link, context ? context->errstr : "out of memory");
        if (context)
            redisAsyncFree(context);
        return;
    }
    link->context = context;
    link->greeting_step = 0;
    context->data = link;
    redisLibeventAttach(context, link->base);
    redisAsyncSetConnectCallback(context, on_connect);
    redisAsyncSetDisconnectCallback(context, on_disconnect);
    greet(link);
}

static void on_looked_up(void *arg, const struct addresses *found, const struct error *error)
{
    struct redis_link *link = arg;
    if (!found->count) {
        went_down(link, error->text);
        return;
    }
    const struct address *address = &found->items[link->attempts++ % found->count];
    char host[NI_MAXHOST] = "";
    getnameinfo((const struct sockaddr *)&address->storage, address->length, host, sizeof host, NULL, 0,
                NI_NUMERICHOST);
    attach(link, redisAsyncConnect(host, link->options->redis.endpoint.port));
}

static void on_timer(void *arg)
{
    struct redis_link *link = arg;
    if (!link->context && !*link->options->redis.socket_path) {
        lookup_start(&link->lookup, link->base, &link->options->redis.endpoint, on_looked_up, link);
    } else if (!link->context) {
        attach(link, redisAsyncConnectUnix(link->options->redis.socket_path));
    } else if (*link->failure.text || (link->unanswered && !link->heard)) {
        drop_context(link);
    } else if (link->unanswered) {
        link->heard = false;
        timer_after(&link->timer, SILENCE_NS);
    }
}

void redis_link_start(struct redis_link *link, struct event_base *base, const struct store_options *options,
                      const struct redis_link_events *events, void *arg)
{
    *link = (struct redis_link){.base = base, .options = options, .events = events, .arg = arg};
    timer_init(&link->timer, base, on_timer, link);
    timer_soon(&link->timer);
}

void redis_link_stop(struct redis_link *link)
{
    link->closing = true;
    lookup_cancel(&link->lookup);
    if (link->context)
        drop_context(link);
    timer_stop(&link->timer);
}
