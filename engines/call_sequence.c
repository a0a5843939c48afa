#include "engines/call_sequence.h"

#include "engines/fleet.h"

#include <stdatomic.h>
#include <stdlib.h>

#define MAX_REPLY_BYTES (64 * MIB)
#define AGAIN_NS (20 * MILLISECOND)
#define RESENDS 3
#define FIRST_RESEND_NS (50 * MILLISECOND)

/* A step with `work`, on its way through the worker. It owns all that the worker touches, so it can outlive its script.
 */
struct sequence_job {
    struct call_sequence *_Atomic sequence; /* NULL once the script has stopped; the worker only tests for that */
    bool (*work)(const struct step_files *files, struct error *error);
    struct step_files files;
    bool worked;
    struct error error;
};

static void advance(void *arg);

void sequence_init(struct call_sequence *sequence, struct engine *engine)
{
    *sequence = (struct call_sequence){.engine = engine};
    timer_init(&sequence->timer, engine->fleet->base, advance, sequence);
}

void sequence_stop(struct call_sequence *sequence)
{
    http_call_cancel(&sequence->call);
    if (sequence->job)
        sequence->job->sequence = NULL;
    sequence->job = NULL;
    timer_stop(&sequence->timer);
    buf_free(&sequence->request.target);
    buf_free(&sequence->request.body);
    sequence->step = NULL;
}

static void end(struct call_sequence *sequence, enum sequence_outcome outcome)
{
    struct error problem = sequence->error;
    if (outcome != SEQUENCE_DONE && sequence->request.target.len)
        error_set(&problem, "%s: %s", buf_text(&sequence->request.target), sequence->error.text);
    sequence_stop(sequence);
    sequence->done(sequence->arg, outcome, outcome == SEQUENCE_DONE ? NULL : problem.text);
}

static struct step_context context_of(struct call_sequence *sequence)
{
    return (struct step_context){
        .engine = sequence->engine, .step = sequence->step, .task = sequence->task, .error = &sequence->error};
}

static uint32_t step_bit(const struct call_sequence *sequence)
{
    return 1U << (sequence->step - sequence->steps);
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

bool step_if_paused_by_us(const struct step_context *context, struct admin_message *call)
{
    (void)call;
    return context->engine->weights->paused_by_us;
}

bool step_if_to_pause(const struct step_context *context, struct admin_message *call)
{
    /* A stray pause of ours may be just about to end, so only that of a failed update is relied on. */
    return step_if_paused_by_us(context, call) &&
           !(context->task->was_in_doubt && context->engine->health == HEALTH_PAUSED);
}

/* If no probe shows whether an engine is paused, a pause that may be ours is ended without asking. */
bool step_if_perhaps_left_paused(const struct step_context *context, struct admin_message *call)
{
    (void)call;
    const struct engine *engine = context->engine;
    return !engine_can(engine, CAN_SHOW_PAUSE) && !engine->weights->in_doubt &&
           (engine->weights->paused_by_us || clock_now() < engine->weights->stray_pause_ns);
}

bool step_if_was_in_doubt(const struct step_context *context, struct admin_message *call)
{
    (void)call;
    return context->task->was_in_doubt;
}

bool step_if_in_a_group(const struct step_context *context, struct admin_message *call)
{
    (void)call;
    return context->engine->weights->group.name != NULL;
}

/* A closed port is not tried again: whatever opens it next is another process. */
static bool resend(struct call_sequence *sequence, const struct http_result *result)
{
    enum resend rule = sequence->step->resend;
    bool busy = result->outcome == HTTP_REPLIED && (result->reply->status == 429 || result->reply->status == 503);
    bool safe = result->outcome == HTTP_UNREACHABLE || result->outcome == HTTP_STARVED ||
                (busy && rule != RESEND_NEVER) || (result->outcome == HTTP_BROKEN && rule == RESEND_FREELY);
    uint64_t wait_ns = FIRST_RESEND_NS << 2 * sequence->resent;
    if (!sequence->task || !safe || sequence->resent == RESENDS || clock_now() + 2 * wait_ns >= sequence->deadline_ns)
        return false;
    sequence->resent++;
    timer_after(&sequence->timer, wait_ns);
    return true;
}

static enum step_verdict judge(struct call_sequence *sequence, const struct http_message *reply)
{
    const struct admin_step *step = sequence->step;
    struct step_context context = context_of(sequence);
    context.status = reply->status;
    context.body = buf_str(&reply->body);
    context.json = json_parse(context.body, NULL);
    bool missing = reply->status == 404 || reply->status == 405 || reply->status == 403 || reply->status == 501;
    if (step->optional && missing) {
        if (sequence->missing)
            *sequence->missing |= step_bit(sequence);
        return STEP_NEXT;
    }
    sequence->passed_over |= step->optional && (reply->status >= 500 || reply->status == 429);
    if (reply->status / 100 != 2 && !step->any_status)
        return step->optional ? STEP_NEXT : step_refused(&context);
    return step->read ? step->read(&context) : STEP_NEXT;
}

static void on_reply(void *arg, const struct http_result *result)
{
    struct call_sequence *sequence = arg;
    sequence->call = NULL;
    sequence->unanswered |=
        result->outcome == HTTP_STALE || result->outcome == HTTP_BROKEN || result->outcome == HTTP_TIMED_OUT;
    sequence->broke |= result->outcome == HTTP_BROKEN;
    if (result->outcome == HTTP_STALE && !sequence->retried) {
        sequence->retried = true;
        advance(sequence);
        return;
    }
    if (resend(sequence, result))
        return;
    if (result->outcome != HTTP_REPLIED) {
        error_set(&sequence->error, "%s", result->problem);
        end(sequence, result->outcome == HTTP_PORT_CLOSED   ? SEQUENCE_PORT_CLOSED
                      : result->outcome == HTTP_UNREACHABLE ? SEQUENCE_UNREACHABLE
                      : result->outcome == HTTP_STARVED     ? SEQUENCE_STARVED
                                                            : SEQUENCE_LOST);
        return;
    }
    if (result->reply->status / 100 == 2) /* one route can hang on a busy engine whose others answer */
        sequence->engine->heard_ns = clock_now();
    enum step_verdict verdict = judge(sequence, result->reply);
    if (verdict == STEP_NEXT) {
        sequence->step++;
        sequence->resent = 0;
        sequence->retried &= !sequence->task;
        advance(sequence);
    } else if (verdict == STEP_AGAIN && clock_now() + 2 * AGAIN_NS < sequence->deadline_ns) {
        timer_after(&sequence->timer, AGAIN_NS);
    } else {
        end(sequence, SEQUENCE_REFUSED);
    }
}

static void run_job(void *arg)
{
    struct sequence_job *job = arg;
    job->worked = job->sequence && job->work(&job->files, &job->error);
}

static void on_job_done(void *arg)
{
    struct sequence_job *job = arg;
    struct call_sequence *sequence = job->sequence;
    if (sequence) {
        sequence->job = NULL;
        if (job->worked) {
            sequence->step++;
            advance(sequence);
        } else {
            sequence->error = job->error;
            end(sequence, SEQUENCE_REFUSED);
        }
    }
    free(job->files.path);
    free(job->files.model_file);
    free(job);
}

static void start_job(struct call_sequence *sequence)
{
    const struct engine *engine = sequence->engine;
    struct sequence_job *job = sequence->job = mem_zalloc(sizeof *job);
    job->sequence = sequence;
    job->work = sequence->step->work;
    mem_replace(&job->files.path, sequence->task->request->path);
    mem_replace(&job->files.model_file, engine->model_file);
    job->files.is_local = engine->is_local;
    worker_run(engine->fleet->disk, run_job, on_job_done, job);
}

static bool prepare(struct call_sequence *sequence)
{
    const struct admin_step *step = sequence->step;
    struct step_context context = context_of(sequence);
    sequence->request.target.len = sequence->request.body.len = 0;
    if (sequence->missing && *sequence->missing & step_bit(sequence))
        return false;
    buf_add_str(&sequence->request.target, str_from(step->target));
    buf_add_str(&sequence->request.body, str_from(step->body));
    return !step->ask || step->ask(&context, &sequence->request);
}

static void advance(void *arg)
{
    static const struct http_call_handler handler = {.done = on_reply};
    struct call_sequence *sequence = arg;
    while ((sequence->step->target || sequence->step->work) && !prepare(sequence))
        sequence->step++;
    if (sequence->step->work) {
        start_job(sequence);
    } else if (sequence->step->target) {
        uint64_t now = clock_now();
        struct http_request request = engine_admin_request(sequence->engine, &sequence->request);
        struct str body = buf_str(&sequence->request.body);
        request.body = &body;
        request.timeout_ns = sequence->deadline_ns > now ? sequence->deadline_ns - now : 1;
        request.max_body = MAX_REPLY_BYTES;
        request.fresh = sequence->step->resend != RESEND_FREELY; /* a pooled connection may have gone stale */
        sequence->call = http_call_start(sequence->engine->origin, &request, &handler, sequence);
    } else {
        end(sequence, SEQUENCE_DONE);
    }
}

void sequence_run(struct call_sequence *sequence, const struct admin_step *steps, const struct sync_task *task,
                  uint32_t *missing, uint64_t timeout_ns, sequence_done_fn *done, void *arg)
{
    static const struct admin_step nothing[] = {{0}};
    sequence_stop(sequence);
    sequence->step = sequence->steps = steps ? steps : nothing;
    sequence->task = task;
    sequence->missing = missing;
    sequence->deadline_ns = clock_now() + timeout_ns;
    sequence->done = done;
    sequence->arg = arg;
    sequence->retried = sequence->unanswered = sequence->broke = sequence->passed_over = false;
    sequence->resent = 0;
    timer_soon(&sequence->timer);
}
