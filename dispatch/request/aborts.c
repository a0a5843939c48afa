#include "dispatch/request/aborts.h"

#include "base/json/write.h"
#include "base/log.h"
#include "dispatch/request/abort_reply.h"
#include "dispatch/request/call.h"

#include <stdlib.h>

#define REPEAT_NS (250 * MILLISECOND)

static void mark(struct sample *sample)
{
    struct daemon *daemon = sample->request->daemon;
    sample->aborted = true;
    daemon->aborts_due = true;
    daemon_poke(daemon);
    if (!daemon->abort_timer.due_ns)
        timer_after(&daemon->abort_timer, REPEAT_NS);
}

static void mark_request(struct request *request, uint64_t until_serial)
{
    for (uint32_t i = 0; i < request->sample_count; i++)
        if (request->samples[i].job.serial <= until_serial)
            mark(&request->samples[i]);
}

void aborts_mark_holdouts(struct daemon *daemon)
{
    LIST_FOR_EACH (request, &daemon->requests, struct request, link)
        for (struct sample *sample = request->samples; sample < request->samples + request->sample_count; sample++)
            if (sample->job.state != JOB_ENDED && gate_is_holdout(&daemon->sched->gate, &sample->job))
                mark(sample);
}

void aborts_mark_until(struct daemon *daemon, uint64_t serial)
{
    LIST_FOR_EACH (request, &daemon->requests, struct request, link)
        mark_request(request, serial);
}

/* SGLang aborts by prefix. vLLM puts its route's prefix before the client's id, and an index after a completion's. */
static bool is_named(const struct request *request, const char *name, bool sglang)
{
    char *own = json_string_dup(body_get(&request->body, sglang ? BODY_RID : BODY_REQUEST_ID));
    struct str header = http_header(request->message, "x-request-id"), rest = str_from(name);
    struct str id = header.ptr && !sglang ? header : str_from(own);
    if (!sglang && !str_skip(&rest, "generate-tokens-") && !str_skip(&rest, "chatcmpl-") && str_skip(&rest, "cmpl-") &&
        rest.len == id.len + strlen("-0") && rest.ptr[id.len] == '-')
        rest.len = id.len;
    bool named = id.len && rest.len && (sglang ? str_starts(id, name) : str_equal(id, rest));
    free(own);
    return named;
}

static void mark_named(struct daemon *daemon, struct str id, bool sglang)
{
    char *name = json_string_dup(id);
    LIST_FOR_EACH (request, &daemon->requests, struct request, link)
        if (is_named(request, name, sglang))
            mark_request(request, UINT64_MAX);
    free(name);
}

void aborts_mark(struct daemon *daemon, struct str json, bool sglang)
{
    struct str ids = json_get(json, "request_ids");
    if (sglang ? json_is_true(json_get(json, "abort_all")) : json.ptr && !json_first(ids).ptr)
        aborts_mark_until(daemon, UINT64_MAX);
    else if (sglang)
        mark_named(daemon, json_get(json, "rid"), true);
    for (struct str rest = json_elements(ids), id; !sglang && json_next(&rest, NULL, &id);)
        mark_named(daemon, id, false);
}

void aborts_repeat(void *arg)
{
    struct daemon *daemon = arg;
    LIST_FOR_EACH (request, &daemon->requests, struct request, link) {
        for (uint32_t i = 0; i < request->sample_count; i++) {
            struct call *call = request->samples[i].call;
            if (!request->samples[i].aborted || !call || !call->http || !engine_can(call->rank->engine, CAN_ABORT))
                continue;
            call_abort_again(call);
            if (call->abort_ignored) {
                daemon->aborts_due = true;
                daemon_poke(daemon);
            }
            timer_after(&daemon->abort_timer, REPEAT_NS);
        }
    }
}

static void end_aborted(struct sample *sample, struct tally tally)
{
    struct buf bare = {0}, text = {0};
    struct reply reply;
    bool streamed = sample->request->body.streamed;
    abort_reply_write(sample, &bare);
    buf_add_text(&text, streamed ? "data: " : "");
    if (sample->joiner && reply_read(&reply, buf_str(&bare), NULL, streamed))
        joiner_close(sample->joiner, &reply, false, STR_NONE, &text);
    else
        buf_add_str(&text, buf_str(&bare));
    struct delivery delivery = {200, HTTP_JSON, buf_str(&text)};
    if (streamed) {
        buf_add_text(&text, "\n\n");
        sample->request->frame(sample, buf_str(&text));
        sample->request->frame(sample, STR("data: [DONE]\n\n"));
        delivery = (struct delivery){200, STR("Content-Type: text/event-stream\r\n"), STR_NONE};
    }
    sample_end(sample, &(struct sample_ending){FINISH_ABORT, tally, delivery});
    buf_free(&bare);
    buf_free(&text);
}

/* Every engine stops a generation whose connection closes. Returns the tokens that a plain stream has passed on. */
static struct tally close_call(struct sample *sample)
{
    struct call *call = sample->call;
    log_warn("%s has ignored the abort of request %s, so its connection is closed", call->rank->name,
             sample->request->id);
    call_stop(call);
    if (!sample->joiner)
        return call->streaming ? call->tally : (struct tally){0};
    sample_requeue(sample, "lost", joiner_break(sample->joiner), REQUEUE_FAULT);
    return (struct tally){0};
}

/* With a status of 200, only a request's last ending frees it. */
void aborts_sweep(struct daemon *daemon)
{
    daemon->aborts_due = false;
    LIST_FOR_EACH (request, &daemon->requests, struct request, link) {
        for (uint32_t i = 0, live = request->live; live && i < request->sample_count; i++) {
            struct sample *sample = &request->samples[i];
            bool ignored = sample->call && sample->call->abort_ignored && sample->call->http;
            if (sample->aborted && sample->job.state != JOB_ENDED && (sample->job.state != JOB_RUNNING || ignored)) {
                live--;
                end_aborted(sample, ignored ? close_call(sample) : (struct tally){0});
            }
        }
    }
}
