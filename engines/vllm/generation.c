/* Generation calls to vLLM, which takes a call's id and its rank in headers. */
#include "engines/generation.h"

#include "engines/vllm/vllm.h"
#include "net/http_message.h"

/* A call on another route is stopped by closing its connection. */
#define NAMED_BY_HEADER (1U << ROUTE_VLLM_GENERATE | 1U << ROUTE_COMPLETIONS | 1U << ROUTE_CHAT | 1U << ROUTE_MESSAGES)

static void address(struct generation_call *call, struct splice *body, struct buf *headers)
{
    (void)body;
    const struct capabilities *capabilities = &call->engine->capabilities;
    call->own_id = !call->has_client_id && NAMED_BY_HEADER >> call->body->route & 1;
    if (call->own_id)
        http_add_header(headers, STR("X-Request-Id"), str_from(call->id));
    uint32_t first_rank = capabilities->takes_global_ranks ? capabilities->first_rank_label : 0;
    if (capabilities->ranks > 1)
        buf_printf(headers, "X-data-parallel-rank: %u\r\n", first_rank + call->rank);
}

static struct str read_abort(struct str json, bool *aborts_all)
{
    struct str ids = json_get(json, "request_ids");
    *aborts_all = json.ptr && !json_first(ids).ptr;
    return json_elements(ids);
}

static char *client_id(const struct body *body, struct str header_id)
{
    return header_id.ptr ? str_dup(header_id) : json_string_dup(body_get(body, BODY_REQUEST_ID));
}

/* vLLM puts its route's prefix before the client's id, and an index after that of a completion. */
static struct str abort_stem(struct str id)
{
    if (!str_skip(&id, "generate-tokens-") && !str_skip(&id, "chatcmpl-") && str_skip(&id, "cmpl-") &&
        id.len > strlen("-0") && id.ptr[id.len - strlen("-0")] == '-')
        id.len -= strlen("-0");
    return id;
}

static bool abort_names(struct str id, struct str own)
{
    return str_equal(own, abort_stem(id)) || (str_skip(&id, "cmpl-") && str_equal(own, id));
}

const struct generation_api generation_vllm = {
    .dialect = {.default_max_tokens = {[ROUTE_COMPLETIONS] = 16, [ROUTE_SKYRL_GENERATE] = 16},
                .experts_start_field = BODY_EXPERTS_PROMPT_START,
                .chat_ids_field = BODY_KV_TRANSFER,
                .keep_stop_key = "include_stop_str_in_output",
                .seeds_by_index = true,
                .hides_partial_characters = true,
                .nulls_absent_fields = true},
    .address = address,
    .why_not_resumed = vllm_why_not_resumed,
    .abort_path = "/abort_requests",
    .read_abort = read_abort,
    .client_id = client_id,
    .abort_stem = abort_stem,
    .abort_names = abort_names,
};
