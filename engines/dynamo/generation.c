/* Generation calls to Dynamo's workers. Each goes through the frontend, pinned to the worker that we have chosen. */
#include "engines/generation.h"

#include "engines/dynamo/discovery.h"
#include "protocol/nvext.h"

#include <inttypes.h>
#include <stdlib.h>

static void address(struct generation_call *call, struct splice *body, struct buf *headers)
{
    const struct capabilities *capabilities = &call->engine->capabilities;
    call->maker = call->engine->worker->id;
    nvext_ask_for_worker(call->body, body);
    buf_printf(headers, "X-Dynamo-Worker-Instance-Id: %" PRIu64 "\r\n", call->maker);
    if (capabilities->ranks > 1 || capabilities->first_rank_label)
        buf_printf(headers, "X-Dynamo-Dp-Rank: %u\r\n", capabilities->first_rank_label + call->rank);
}

/* These headers, with their older spellings, would choose a worker or a rank at the frontend. */
static bool header_is_ours(struct str name)
{
    if (generation_header_is_ours(name))
        return true;
    if (!str_starts_nocase(name, "x-"))
        return false;
    name = str_slice(name, strlen(str_starts_nocase(name, "x-dynamo-") ? "x-dynamo-" : "x-"), name.len);
    return str_is_nocase(name, "worker-instance-id") || str_is_nocase(name, "prefill-instance-id") ||
           str_is_nocase(name, "dp-rank") || str_is_nocase(name, "prefill-dp-rank");
}

/* A frame that holds no output, such as a chat's role, need not name its maker. */
static const char *check_maker(struct generation_call *call, const struct reply *reply)
{
    enum maker maker = nvext_maker(reply, call->maker);
    bool has_output = !reply->is_frame || reply_get(reply, REPLY_TEXT).len > 2 ||
                      reply_get(reply, REPLY_DELTA).len > 2 || reply_get(reply, REPLY_REASONING).len > 2 ||
                      reply->at[REPLY_NVEXT_IDS].count || (reply->finish && reply->finish != FINISH_ERROR);
    call->maker_confirmed |= maker == MAKER_PINNED;
    if (maker == MAKER_OTHER)
        return "Dynamo's frontend gave it to another worker than the one that it was pinned to";
    if (has_output && !call->maker_confirmed)
        return "Dynamo's frontend does not say which worker answered; DYN_DISABLE_FRONTEND_NVEXT must be off";
    return NULL;
}

struct inquiry {
    struct discovery_waiter waiter;
    bool refused, may_lack_worker;
    void (*done)(struct generation_call *call, enum error_cause cause);
};

static void cancel_inquiry(struct generation_call *call)
{
    discovery_cancel(&call->inquiry->waiter);
    free(call->inquiry);
    call->inquiry = NULL;
}

static void on_listed(void *arg)
{
    struct generation_call *call = arg;
    const struct inquiry inquiry = *call->inquiry;
    const struct discovered_worker *worker = call->engine->worker;
    bool gone = worker->standing != STANDING_LISTED || worker->id != call->maker;
    cancel_inquiry(call);
    if (!inquiry.refused)
        inquiry.done(call, gone ? CAUSE_LOST : CAUSE_ENGINE);
    else if (gone && worker->standing != STANDING_UNPROBED)
        inquiry.done(call, CAUSE_UNROUTED);
    else /* The router's view can lag behind the list. */
        inquiry.done(call, inquiry.may_lack_worker ? CAUSE_MAYBE_UNROUTED : CAUSE_REQUEST);
}

/*
 * The frontend answers for a worker that has gone with 400, 404 or 500, so only its list of workers tells. A 400 for a
 * pin to a worker that it lacks says just "Invalid request", where a fault of the body is spelled out.
 */
static bool inquire(struct generation_call *call, int status, bool in_stream, struct str body,
                    void (*done)(struct generation_call *call, enum error_cause cause))
{
    bool refused = !in_stream && status < 500, is_bad_request = refused && status == 400;
    bool may_lack_worker =
        is_bad_request && json_string_is(json_get(json_parse(body, NULL), "message"), "Invalid request");
    if ((status != 400 && status != 404 && status < 500) || (is_bad_request && !may_lack_worker))
        return false;
    call->inquiry = mem_zalloc(sizeof *call->inquiry);
    *call->inquiry = (struct inquiry){.refused = refused, .may_lack_worker = may_lack_worker, .done = done};
    discovery_await(&call->inquiry->waiter, call->engine->fleet->discovery, on_listed, call);
    return true;
}

const struct generation_api generation_dynamo = {
    .dialect = {.seeds_by_index = true, .hides_default_limit = true, .ids_in_nvext = true},
    .address = address,
    .header_is_ours = header_is_ours,
    .returns_ids = nvext_asks_for_ids,
    .check_maker = check_maker,
    .inquire = inquire,
    .cancel_inquiry = cancel_inquiry,
    .overloaded_status = 529,
};
