#include "dispatch/request/aborts.h"

#include "base/log.h"
#include "dispatch/request/call.h"
#include "dispatch/request/spans.h"
#include "engines/weights.h"
#include "protocol/agent_abort.h"
#include "protocol/sse.h"

#include <stdlib.h>

#define REPEAT_NS (250 * MILLISECOND)

static void mark(struct sample *sample)
{
    struct daemon *daemon = sample->request->daemon;
    sample->aborted = true;
    if (sample->job.state != JOB_ENDED)
        sample_abort_is_due(sample);
    if (!daemon->abort_timer.due_ns)
        timer_after(&daemon->abort_timer, REPEAT_NS);
}

void aborts_mark_request(struct request *request)
{
    for (uint32_t i = 0; i < request->sample_count; i++)
        mark(&request->samples[i]);
    request_abort_unfed(request, false);
}

void aborts_mark_holdouts(void *arg)
{
    struct daemon *daemon = arg;
    LIST_FOR_EACH (request, &daemon->requests, struct request, link) {
        for (uint32_t i = 0; i < request->sample_count; i++)
            if (gate_is_holdout(&daemon->sched->gate, &request->samples[i].job))
                mark(&request->samples[i]);
        request_abort_unfed(request, true);
    }
}

void aborts_mark_all(void *arg)
{
    LIST_FOR_EACH (request, &((struct daemon *)arg)->requests, struct request, link)
        aborts_mark_request(request);
}

struct named_request {
    char *id;
    struct request *request;
};

typedef VEC(struct named_request) named_requests;

static int by_id(const void *left, const void *right)
{
    return strcmp(((const struct named_request *)left)->id, ((const struct named_request *)right)->id);
}

/* `named` is in order of id, so those that begin with the stem are together. */
static void mark_by_id(const named_requests *named, const struct generation_api *api, struct str id)
{
    char *stem = str_dup(api->abort_stem ? api->abort_stem(id) : id);
    size_t at = 0;
    for (size_t end = named->count; at < end;) {
        size_t middle = at + (end - at) / 2;
        if (strcmp(named->items[middle].id, stem) < 0)
            at = middle + 1;
        else
            end = middle;
    }
    for (; *stem && at < named->count && str_starts(str_from(named->items[at].id), stem); at++)
        if (!api->abort_names || api->abort_names(id, str_from(named->items[at].id)))
            aborts_mark_request(named->items[at].request);
    free(stem);
}

static void mark_named(struct daemon *daemon, const struct generation_api *api, struct str json)
{
    bool all;
    struct str rest = api->read_abort(json, &all), value;
    if (all) {
        aborts_mark_all(daemon);
        return;
    }
    named_requests named = {0};
    LIST_FOR_EACH (request, &daemon->requests, struct request, link) {
        char *id = api->client_id(&request->body, http_header(request->message, "x-request-id"));
        if (id)
            VEC_ADD(&named, (struct named_request){id, request});
    }
    if (named.count)
        qsort(named.items, named.count, sizeof *named.items, by_id);
    while (named.count && json_next(&rest, NULL, &value)) {
        char *id = json_string_dup(value);
        mark_by_id(&named, api, str_from(id));
        free(id);
    }
    VEC_FOR_EACH (entry, &named)
        free(entry->id);
    VEC_FREE(&named);
}

void aborts_mark_named(void *arg, struct str path, struct str json)
{
    for (int i = 0; engine_kind_name(i); i++) {
        const struct generation_api *api = engine_kind_at(i)->generation;
        if (api->abort_path && str_is(path, api->abort_path))
            mark_named(arg, api, json);
    }
}

void aborts_repeat(void *arg)
{
    struct daemon *daemon = arg;
    LIST_FOR_EACH (call, &daemon->calls, struct call, link) {
        if (!call->sample->aborted || !call->http || !engine_can(call->rank->engine, CAN_ABORT))
            continue;
        call_abort_again(call);
        if (call->abort_ignored)
            sample_abort_is_due(call->sample);
        timer_after(&daemon->abort_timer, REPEAT_NS);
    }
}

static struct aborted_call describe(const struct sample *sample)
{
    const struct request *request = sample->request;
    const char *version = spans_last_version(sample, 1);
    const struct engine_kind *kind = request->daemon->fleet->support[ROUTE_CHAT].kind;
    return (struct aborted_call){.body = &request->body,
                                 .id = request->id,
                                 .version = version ? version : request->daemon->fleet->weights->version,
                                 .prompt = sample->prompt,
                                 .is_sglangs_chat = request->body.route == ROUTE_CHAT && kind &&
                                                    kind->generation->dialect.chat_ids_field == BODY_CHAT_IDS,
                                 .split = request->split,
                                 .sequences = sample->job.spec.width,
                                 .prompt_tokens = (int64_t)sample_prompt_tokens(sample) + sample_held_tokens(sample),
                                 .created = (int64_t)clock_to_unix(clock_now())};
}

/* On these routes the engines report some aborts as a natural end, so their replies are not waited for. */
static void end_agents_turn(struct sample *sample)
{
    const struct call *running = sample->call;
    if (running && running->tally.finish && !running->abort_ignored) /* Only the end of its reply is still to come. */
        return;
    struct aborted_call call = describe(sample);
    struct tally tally = call_stop(sample->call);
    struct buf text = {0};
    call.id = running && running->response_id ? running->response_id : call.id;
    agent_abort_write(&call, running && running->relayed, tally_output_tokens(&tally), &text);
    struct delivery delivery = {200, HTTP_JSON, buf_str(&text), &text};
    if (call.body->streamed) {
        sample->request->frame(sample, buf_str(&text));
        delivery = (struct delivery){200, SSE_CONTENT_TYPE, STR_NONE, NULL};
    }
    sample_end(sample, FINISH_ABORT, tally, delivery);
    buf_free(&text);
}

static void end_aborted(struct sample *sample, struct tally tally)
{
    const struct request *request = sample->request;
    if (route_is_pooling(request->body.route)) {
        sample_fail(sample, 503, "aborted", "the request was aborted before an engine had answered it");
        return;
    }
    struct aborted_call call = describe(sample);
    struct buf bare = {0}, text = {0};
    struct reply reply;
    bool streamed = request->body.streamed;
    for (uint32_t frame = 0; abort_reply_write(&call, frame, &bare); frame++, bare.len = 0) {
        text.len = 0;
        buf_add_text(&text, streamed ? "data: " : "");
        if (sample->joiner && reply_read(&reply, buf_str(&bare), NULL, streamed))
            joiner_close(sample_joiner(sample), &reply, false, STR_NONE, &text);
        else
            buf_add_str(&text, buf_str(&bare));
        if (streamed) {
            buf_add_text(&text, "\n\n");
            request->frame(sample, buf_str(&text));
        }
    }
    struct delivery delivery = {200, HTTP_JSON, buf_str(&text), &text};
    if (streamed) {
        request->frame(sample, STR(SSE_DONE_FRAME));
        delivery = (struct delivery){200, SSE_CONTENT_TYPE, STR_NONE, NULL};
    }
    sample_end(sample, FINISH_ABORT, tally, delivery);
    buf_free(&bare);
    buf_free(&text);
}

/* Every engine stops a generation whose connection closes. Returns the tokens that a plain stream has passed on. */
static struct tally close_call(struct sample *sample)
{
    log_warn("%s has ignored the abort of request %s, so its connection is closed", sample->call->rank->name,
             sample->request->id);
    struct tally passed_on = call_stop(sample->call);
    if (!sample->joiner)
        return passed_on;
    sample_requeue(sample, "lost", joiner_break(sample_joiner(sample)), REQUEUE_REFUSED);
    return (struct tally){0};
}

void aborts_sweep(struct daemon *daemon)
{
    for (struct sample *sample; (sample = LIST_FIRST_OF(&daemon->aborts_due, struct sample, abort_link));) {
        list_remove(&daemon->aborts_due, &sample->abort_link);
        sample->abort_is_due = false;
        bool ignored = sample->call && sample->call->abort_ignored && sample->call->http;
        if (route_is_agents(sample->request->body.route))
            end_agents_turn(sample);
        else if (sample->job.state != JOB_RUNNING || ignored)
            end_aborted(sample, ignored ? close_call(sample) : (struct tally){0});
    }
}
