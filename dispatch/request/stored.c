#include "dispatch/request/stored.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static struct engine *engine_of(const struct daemon *daemon, const struct response_home *home)
{
    struct engine *engine = home ? daemon->fleet->ranks[home->replica]->engine : NULL;
    return engine && !engine->retired ? engine : NULL;
}

struct engine *stored_engine(const struct daemon *daemon, struct str id)
{
    return engine_of(daemon, response_homes_find(&daemon->response_homes, id));
}

static bool may_be_stored(const struct body *body)
{
    return !str_is(body_get(body, BODY_STORE), "false");
}

/* A client that sends the earlier turns again is followed by its prompt, which a new name would prevent. */
static bool repeats_earlier_turns(const struct body *body)
{
    for (struct str rest = json_elements(body_get(body, BODY_PROMPT)), item; json_next(&rest, NULL, &item);)
        if (json_string_is(json_get(item, "role"), "assistant") || json_get(item, "call_id").ptr)
            return true;
    return false;
}

/* An engine that is paused, asleep or being updated will be back with its responses, and is waited for. */
static bool is_out_of_service(const struct engine *engine)
{
    if (engine->weights->updating || engine->health == HEALTH_PAUSED || engine->health == HEALTH_ASLEEP)
        return false;
    for (uint32_t i = 0; i < engine->capabilities.ranks; i++)
        if (!rank_problem(engine->ranks[i]))
            return false;
    return true;
}

void stored_bind(struct request *request, struct job_spec *spec, char name[CHAIN_NAME_BYTES])
{
    struct daemon *daemon = request->daemon;
    const struct body *body = &request->body;
    char *previous = json_string_dup(body_get(body, BODY_PREVIOUS));
    const struct response_home *home =
        previous ? response_homes_find(&daemon->response_homes, str_from(previous)) : NULL;
    spec->prompt_is_partial = previous != NULL;
    spec->owner = request->owner = engine_of(daemon, home);
    free(previous);
    if (request->owner) {
        list_append(&daemon->bound, &request->bound_link);
        daemon->bound_may_be_stuck |= is_out_of_service(request->owner);
    }
    if (spec->session || request->live > 1)
        return;
    if (home && home->chain)
        request->chain = home->chain;
    else if (may_be_stored(body) && (spec->prompt_is_partial || !repeats_earlier_turns(body)))
        request->chain = request->ticket.serial;
    snprintf(name, CHAIN_NAME_BYTES, "\n%" PRIu64, request->chain); /* No header can hold such a name. */
    spec->session = request->chain ? name : NULL;
}

void stored_unbind(struct request *request)
{
    if (request->owner)
        list_remove(&request->daemon->bound, &request->bound_link);
    request->owner = NULL;
}

void stored_note_reply(struct call *call)
{
    const struct request *request = call->sample->request;
    if (request->body.route != ROUTE_RESPONSES || call->response_id)
        return;
    call->response_id = json_string_dup(reply_get(&call->reply, REPLY_ID));
    if (call->response_id && may_be_stored(&request->body))
        response_homes_add(&request->daemon->response_homes, str_from(call->response_id), call->rank->replica->id,
                           request->chain);
}

static struct sample *find_waiting(const struct request *request)
{
    for (uint32_t i = 0; i < request->sample_count; i++)
        if (request->samples[i].job.state != JOB_ENDED && request->samples[i].job.state != JOB_RUNNING)
            return &request->samples[i];
    return NULL;
}

/* An ending may free its request, so the walk goes on from the last one that was passed. */
void stored_sweep(struct daemon *daemon)
{
    for (struct request *passed = NULL; daemon->bound_may_be_stuck;) {
        struct request *request = passed ? LIST_AFTER(passed, struct request, bound_link)
                                         : LIST_FIRST_OF(&daemon->bound, struct request, bound_link);
        struct sample *stuck = request && is_out_of_service(request->owner) ? find_waiting(request) : NULL;
        daemon->bound_may_be_stuck = request != NULL;
        if (!stuck) {
            passed = request;
            continue;
        }
        struct error error;
        const struct rank_state *rank = request->owner->ranks[0];
        error_set(&error, "only %s has the response that previous_response_id names, and it is %s: %s",
                  request->owner->url, rank_state_name(rank), rank_problem(rank));
        sample_fail(stuck, 503, "response_unreachable", error.text);
    }
}
