#include "engines/aborts.h"

#include "base/log.h"
#include "engines/fleet.h"

#include <stdlib.h>

#define ERRAND_TIMEOUT_NS (30 * SECOND)
#define DISTRUST_NS (600 * SECOND)
#define GATHER_NS (5 * MILLISECOND)
#define COPIES_FOR_EACH_PROCESS 3 /* The kernel picks a process at random, so 19 aborts in 20 then land. */
#define ASSUMED_PROCESSES 4
#define MOST_COPIES 96

struct errand {
    struct link link;
    struct engine *engine;
    struct admin_message request;
    struct http_call *call;
    bool retried, fresh, is_abort;
};

static void admin_call_free(struct admin_message *call)
{
    buf_free(&call->target);
    buf_free(&call->body);
}

static void errand_free(struct errand *errand)
{
    http_call_cancel(&errand->call);
    list_remove(&errand->engine->errands, &errand->link);
    admin_call_free(&errand->request);
    free(errand);
}

static void note_refused_abort(struct engine *engine, int status)
{
    if (!engine_can(engine, CAN_ABORT) || !(status == 401 || status == 403 || status == 404 || status == 405))
        return;
    log_warn("%s answers an abort with status %d, so its generations are cut only by a limit", engine->url, status);
    engine->capabilities.can &= ~(uint32_t)CAN_ABORT;
    engine_publish(engine);
}

static void send_errand(struct errand *errand);

static void on_errand_done(void *arg, const struct http_result *result)
{
    struct errand *errand = arg;
    errand->call = NULL;
    if (result->outcome == HTTP_STALE && !errand->retried) {
        errand->retried = true;
        send_errand(errand);
        return;
    }
    if (errand->is_abort && result->outcome == HTTP_REPLIED)
        note_refused_abort(errand->engine, result->reply->status);
    errand_free(errand);
}

static void send_errand(struct errand *errand)
{
    static const struct http_call_handler handler = {.done = on_errand_done};
    struct http_request request = engine_admin_request(errand->engine, &errand->request);
    struct str body = buf_str(&errand->request.body);
    request.body = &body;
    request.timeout_ns = ERRAND_TIMEOUT_NS;
    request.max_body = MIB;
    request.fresh = errand->fresh;
    errand->call = http_call_start(errand->engine->origin, &request, &handler, errand);
}

static void start_errand(struct errand first)
{
    struct errand *errand = mem_zalloc(sizeof *errand);
    *errand = first;
    list_append(&errand->engine->errands, &errand->link);
    send_errand(errand);
}

void engine_send(struct engine *engine, struct admin_message call)
{
    start_errand((struct errand){.engine = engine, .request = call});
}

/* A pooled connection would reach the same process every time. */
static void send_abort_to_every_process(struct engine *engine, struct admin_message *call)
{
    uint32_t processes =
        engine->capabilities.api_processes > 1 ? engine->capabilities.api_processes : ASSUMED_PROCESSES;
    for (uint32_t i = 0; i < MIN(COPIES_FOR_EACH_PROCESS * (uint64_t)processes, MOST_COPIES); i++) {
        struct admin_message copy = {0};
        buf_add_str(&copy.target, buf_str(&call->target));
        buf_add_str(&copy.body, buf_str(&call->body));
        start_errand((struct errand){.engine = engine, .request = copy, .fresh = true, .is_abort = true});
    }
    admin_call_free(call);
}

static void on_aborts_gathered(void *arg)
{
    struct engine *engine = arg;
    send_abort_to_every_process(engine, &engine->aborts.gathered);
}

void engine_abort(struct engine *engine, enum route route, const char *call_id)
{
    const struct engine_kind *kind = engine->capabilities.kind;
    bool may_miss = engine_aborts_may_miss(engine);
    if (may_miss && kind->aborts_in_batches) {
        kind->abort(engine, route, call_id, &engine->aborts.gathered);
        if (!engine->aborts.timer.due_ns)
            timer_after(&engine->aborts.timer, GATHER_NS);
        return;
    }
    struct admin_message call = {0};
    kind->abort(engine, route, call_id, &call);
    start_errand((struct errand){.engine = engine, .request = call, .fresh = may_miss, .is_abort = true});
}

void engine_abort_missed(struct engine *engine)
{
    bool is_news = !engine_aborts_may_miss(engine);
    engine->aborts.distrusted_until_ns = clock_now() + DISTRUST_NS;
    if (!is_news)
        return;
    log_warn("%s went on with a call that it was told to abort, as when several API processes share its port; "
             "its generations are cut by a limit for now",
             engine->url);
    engine_publish(engine);
}

bool engine_aborts_may_miss(const struct engine *engine)
{
    return capabilities_aborts_may_miss(&engine->capabilities) || clock_now() < engine->aborts.distrusted_until_ns;
}

void errands_start(struct engine *engine)
{
    timer_init(&engine->aborts.timer, engine->fleet->base, on_aborts_gathered, engine);
}

void errands_stop(struct engine *engine)
{
    LIST_FOR_EACH (errand, &engine->errands, struct errand, link)
        errand_free(errand);
    timer_stop(&engine->aborts.timer);
    admin_call_free(&engine->aborts.gathered);
}
