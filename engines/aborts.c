/* Sends aborts, and notices an engine on which they do not work. */
#include "engines/aborts.h"

#include "base/log.h"
#include "engines/fleet.h"

#define DISTRUST_NS (600 * SECOND)
#define GATHER_NS (5 * MILLISECOND)
#define COPIES_FOR_EACH_PROCESS 3 /* The kernel picks a process at random, so 19 aborts in 20 then land. */
#define ASSUMED_PROCESSES 4
#define MOST_COPIES 96

static void note_answer(const struct admin_call *call)
{
    struct engine *engine = call->engine;
    int status = call->reply.status;
    if (status)
        engine->aborts.answered_ns = MAX(engine->aborts.answered_ns, call->deadline_ns - call->options.timeout_ns);
    if (!engine_can(engine, CAN_ABORT) || !(status == 401 || status == 403 || status == 404 || status == 405))
        return;
    log_warn("%s answers an abort with status %d, so its generations are cut only by a limit", engine->url, status);
    engine->capabilities.can &= ~(uint32_t)CAN_ABORT;
    engine_publish(engine);
}

/* Where an abort may miss, it takes a new connection: a pooled one would reach the same process every time. */
static void send_copies(struct engine *engine, struct admin_call *call, uint64_t copies, bool may_miss)
{
    while (copies--)
        admin_call_unawaited(engine, buf_str(&call->target), buf_str(&call->body),
                             may_miss ? RESEND_NEVER : RESEND_FREELY, note_answer);
    admin_call_clear(call);
}

static void send_gathered_to_every_process(void *arg)
{
    struct engine *engine = arg;
    uint64_t processes =
        engine->capabilities.api_processes > 1 ? engine->capabilities.api_processes : ASSUMED_PROCESSES;
    send_copies(engine, &engine->aborts.gathered, MIN(COPIES_FOR_EACH_PROCESS * processes, MOST_COPIES), true);
}

void engine_abort(struct engine *engine, enum route route, const char *call_id)
{
    const struct engine_kind *kind = engine->capabilities.kind;
    bool may_miss = engine_aborts_may_miss(engine), gathers = may_miss && kind->aborts_in_batches;
    struct admin_call alone = {0}, *call = gathers ? &engine->aborts.gathered : &alone;
    kind->abort(engine, route, call_id, call);
    if (!gathers) {
        send_copies(engine, call, 1, may_miss);
    } else if (!call->timer.due_ns) {
        timer_init(&call->timer, engine->fleet->base, send_gathered_to_every_process, engine);
        timer_after(&call->timer, GATHER_NS);
    }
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
