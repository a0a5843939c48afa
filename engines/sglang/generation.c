/* Generation calls to SGLang, which takes a call's id and its rank in the body. */
#include "engines/generation.h"

#include "base/json/write.h"
#include "engines/sglang/sglang.h"
#include "protocol/rewrite.h"

#include <stdlib.h>

/* A reload from disk renames the model to the checkpoint's path, and the Responses API then refuses its old name. */
static void follow_renaming(const struct generation_call *call, struct splice *body)
{
    const struct engine *engine = call->engine;
    struct str asked = body_get(call->body, BODY_MODEL), present = buf_str(&engine->present_name);
    if (!asked.len || !present.len || str_equal(asked, present))
        return;
    struct str listed = json_get(json_first(json_get(buf_str(&engine->models), "data")), "id");
    if (str_equal(asked, buf_str(&engine->first_name)) || str_equal(asked, listed))
        buf_add_str(rewrite_field(call->body, BODY_MODEL, body), present);
}

/* These routes have no `rid`. A response goes by its own id, and the others take none. */
static void address_without_rid(struct generation_call *call, struct splice *body, struct buf *headers)
{
    call->own_id = call->body->route == ROUTE_RESPONSES && !json_given(body_get(call->body, BODY_REQUEST_ID));
    if (call->body->route == ROUTE_RESPONSES)
        follow_renaming(call, body);
    if (call->own_id)
        buf_printf(rewrite_field(call->body, BODY_REQUEST_ID, body), "\"" RESPONSE_ID_PREFIX "%s\"", call->id);
    if (call->engine->capabilities.ranks > 1)
        buf_printf(headers, "X-Data-Parallel-Rank: %u\r\n", call->rank);
}

/* SGLang gives the sequences of a batch ids of its own, and must never see the same id twice. */
static void address(struct generation_call *call, struct splice *body, struct buf *headers)
{
    if (!body_key(call->body->route, BODY_RID)) {
        address_without_rid(call, body, headers);
        return;
    }
    call->own_id = call->is_single && !(call->is_first && json_given(body_get(call->body, BODY_RID)));
    if (call->own_id)
        json_quote(rewrite_field(call->body, BODY_RID, body), str_from(call->id));
    if (call->engine->capabilities.ranks > 1)
        buf_add_u64(rewrite_field(call->body, BODY_RANK, body), call->rank);
}

static struct str read_abort(struct str json, bool *aborts_all)
{
    *aborts_all = json_is_true(json_get(json, "abort_all"));
    return json_get(json, "rid");
}

/* SGLang aborts every request whose id begins with the one given. */
static char *client_id(const struct body *body, struct str header_id)
{
    (void)header_id;
    return json_string_dup(body_get(body, body->route == ROUTE_RESPONSES ? BODY_REQUEST_ID : BODY_RID));
}

const struct generation_api generation_sglang = {
    .dialect = {.default_max_tokens = {[ROUTE_SGLANG_GENERATE] = 128, [ROUTE_COMPLETIONS] = 16},
                .experts_start_field = BODY_EXPERTS_START,
                .chat_ids_field = BODY_CHAT_IDS,
                .matches_stops_in_tokens = true,
                .keep_stop_key = "no_stop_trim",
                .penalises_output = true},
    .address = address,
    .why_not_resumed = sglang_why_not_resumed,
    .timed_out_text = "running timeout",
    .out_of_memory_text = "etract", /* It may say "Retracted", "Retraction" or "cannot be retracted". */
    .queued_abort_text = "in waiting queue",
    .abort_path = "/abort_request",
    .read_abort = read_abort,
    .client_id = client_id,
};
