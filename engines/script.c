#include "engines/script.h"

#include "engines/fleet.h"

#include <stdatomic.h>
#include <stdlib.h>

#define MAX_REPLY_BYTES (64 * MIB)
#define AGAIN_NS (20 * MILLISECOND)
#define RESENDS 3
#define FIRST_RESEND_NS (50 * MILLISECOND)

/* A step with `work`, on its way through the worker. It owns all that the worker touches, so it can outlive its script.
 */
struct script_job {
    struct script *_Atomic script; /* NULL once the script has stopped; the worker only tests for that */
    bool (*work)(const struct step_files *files, struct error *error);
    struct step_files files;
    bool worked;
    struct error error;
};

static void advance(void *arg);

void script_init(struct script *script, struct engine *engine)
{
    *script = (struct script){.engine = engine};
    timer_init(&script->timer, engine->fleet->base, advance, script);
}

void script_stop(struct script *script)
{
    http_call_cancel(&script->call);
    if (script->job)
        script->job->script = NULL;
    script->job = NULL;
    timer_stop(&script->timer);
    buf_free(&script->request.target);
    buf_free(&script->request.body);
    script->step = NULL;
}

static void end(struct script *script, enum script_outcome outcome)
{
    struct error problem = script->error;
    if (outcome != SCRIPT_DONE && script->request.target.len)
        error_set(&problem, "%s: %s", buf_text(&script->request.target), script->error.text);
    script_stop(script);
    script->done(script->arg, outcome, outcome == SCRIPT_DONE ? NULL : problem.text);
}

static struct step_context context_of(struct script *script)
{
    return (struct step_context){
        .engine = script->engine, .step = script->step, .task = script->task, .error = &script->error};
}

static uint32_t step_bit(const struct script *script)
{
    return 1U << (script->step - script->steps);
}

enum step_verdict step_refused(const struct step_context *context)
{
    error_set(context->error, "status %d: %.*s", context->status, STR_ARG(context->body));
    return STEP_FAILED;
}

enum step_verdict step_read_success(const struct step_context *context)
{
    return str_is(json_get(context->json, "success"), "false") ? step_refused(context) : STEP_NEXT;
}

enum step_verdict step_read_if_present(const struct step_context *context)
{
    return context->status == 404       ? STEP_NEXT
           : context->status / 100 == 2 ? step_read_success(context)
                                        : step_refused(context);
}

bool step_if_paused_by_us(const struct step_context *context, struct admin_call *call)
{
    (void)call;
    return context->engine->weights.paused_by_us;
}

bool step_if_to_pause(const struct step_context *context, struct admin_call *call)
{
    /* A stray pause of ours may be just about to end, so only that of a failed update is relied on. */
    return step_if_paused_by_us(context, call) &&
           !(context->task->was_in_doubt && context->engine->health == HEALTH_PAUSED);
}

bool step_if_was_in_doubt(const struct step_context *context, struct admin_call *call)
{
    (void)call;
    return context->task->was_in_doubt;
}

bool step_if_in_a_group(const struct step_context *context, struct admin_call *call)
{
    (void)call;
    return context->engine->group.name != NULL;
}

/* A closed port is not tried again: whatever opens it next is another process. */
static bool resend(struct script *script, const struct http_result *result)
{
    enum resend rule = script->step->resend;
    bool busy = result->outcome == HTTP_REPLIED && (result->reply->status == 429 || result->reply->status == 503);
    bool safe = result->outcome == HTTP_UNREACHABLE || result->outcome == HTTP_STARVED ||
                (busy && rule != RESEND_NEVER) || (result->outcome == HTTP_BROKEN && rule == RESEND_FREELY);
    uint64_t wait_ns = FIRST_RESEND_NS << 2 * script->resent;
    if (!script->task || !safe || script->resent == RESENDS || clock_now() + 2 * wait_ns >= script->deadline_ns)
        return false;
    script->resent++;
    timer_after(&script->timer, wait_ns);
    return true;
}

static enum step_verdict judge(struct script *script, const struct http_message *reply)
{
    const struct step *step = script->step;
    struct step_context context = context_of(script);
    context.status = reply->status;
    context.body = buf_str(&reply->body);
    context.json = json_parse(context.body, NULL);
    bool missing = reply->status == 404 || reply->status == 405 || reply->status == 403 || reply->status == 501;
    if (step->optional && missing) {
        if (script->missing)
            *script->missing |= step_bit(script);
        return STEP_NEXT;
    }
    script->passed_over |= step->optional && (reply->status >= 500 || reply->status == 429);
    if (reply->status / 100 != 2 && !step->any_status)
        return step->optional ? STEP_NEXT : step_refused(&context);
    return step->read ? step->read(&context) : STEP_NEXT;
}

static void on_reply(void *arg, const struct http_result *result)
{
    struct script *script = arg;
    script->call = NULL;
    script->unanswered |=
        result->outcome == HTTP_STALE || result->outcome == HTTP_BROKEN || result->outcome == HTTP_TIMED_OUT;
    script->broke |= result->outcome == HTTP_BROKEN;
    if (result->outcome == HTTP_STALE && !script->retried) {
        script->retried = true;
        advance(script);
        return;
    }
    if (resend(script, result))
        return;
    if (result->outcome != HTTP_REPLIED) {
        error_set(&script->error, "%s", result->problem);
        end(script, result->outcome == HTTP_PORT_CLOSED   ? SCRIPT_PORT_CLOSED
                    : result->outcome == HTTP_UNREACHABLE ? SCRIPT_UNREACHABLE
                    : result->outcome == HTTP_STARVED     ? SCRIPT_STARVED
                                                          : SCRIPT_LOST);
        return;
    }
    if (result->reply->status / 100 == 2) /* one route can hang on a busy engine whose others answer */
        script->engine->heard_ns = clock_now();
    enum step_verdict verdict = judge(script, result->reply);
    if (verdict == STEP_NEXT) {
        script->step++;
        script->resent = 0;
        script->retried &= !script->task;
        advance(script);
    } else if (verdict == STEP_AGAIN && clock_now() + 2 * AGAIN_NS < script->deadline_ns) {
        timer_after(&script->timer, AGAIN_NS);
    } else {
        end(script, SCRIPT_REFUSED);
    }
}

static void run_job(void *arg)
{
    struct script_job *job = arg;
    job->worked = job->script && job->work(&job->files, &job->error);
}

static void on_job_done(void *arg)
{
    struct script_job *job = arg;
    struct script *script = job->script;
    if (script) {
        script->job = NULL;
        if (job->worked) {
            script->step++;
            advance(script);
        } else {
            script->error = job->error;
            end(script, SCRIPT_REFUSED);
        }
    }
    free(job->files.path);
    free(job->files.model_file);
    free(job);
}

static void start_job(struct script *script)
{
    const struct engine *engine = script->engine;
    struct script_job *job = script->job = mem_zalloc(sizeof *job);
    job->script = script;
    job->work = script->step->work;
    mem_replace(&job->files.path, script->task->order->path);
    mem_replace(&job->files.model_file, engine->model_file);
    job->files.is_local = engine->is_local;
    worker_run(engine->fleet->disk, run_job, on_job_done, job);
}

static bool prepare(struct script *script)
{
    const struct step *step = script->step;
    struct step_context context = context_of(script);
    script->request.target.len = script->request.body.len = 0;
    if (script->missing && *script->missing & step_bit(script))
        return false;
    buf_add_str(&script->request.target, str_from(step->target));
    buf_add_str(&script->request.body, str_from(step->body));
    return !step->ask || step->ask(&context, &script->request);
}

static void advance(void *arg)
{
    static const struct http_call_handler handler = {.done = on_reply};
    struct script *script = arg;
    while ((script->step->target || script->step->work) && !prepare(script))
        script->step++;
    if (script->step->work) {
        start_job(script);
    } else if (script->step->target) {
        uint64_t now = clock_now();
        struct http_request request = engine_admin_request(script->engine, &script->request);
        struct str body = buf_str(&script->request.body);
        request.body = &body;
        request.timeout_ns = script->deadline_ns > now ? script->deadline_ns - now : 1;
        request.max_body = MAX_REPLY_BYTES;
        request.fresh = script->step->resend != RESEND_FREELY; /* a pooled connection may have gone stale */
        script->call = http_call_start(script->engine->origin, &request, &handler, script);
    } else {
        end(script, SCRIPT_DONE);
    }
}

void script_run(struct script *script, const struct step *steps, const struct sync_task *task, uint32_t *missing,
                uint64_t timeout_ns, script_done_fn *done, void *arg)
{
    static const struct step nothing[] = {{0}};
    script_stop(script);
    script->step = script->steps = steps ? steps : nothing;
    script->task = task;
    script->missing = missing;
    script->deadline_ns = clock_now() + timeout_ns;
    script->done = done;
    script->arg = arg;
    script->retried = script->unanswered = script->broke = script->passed_over = false;
    script->resent = 0;
    timer_soon(&script->timer);
}
