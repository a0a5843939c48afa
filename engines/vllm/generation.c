/* Generation calls to vLLM, which takes a call's id and its rank in headers. */
#include "engines/generation.h"

#include "net/http_message.h"

#include <stdlib.h>

static void address(struct generation_call *call, struct splice *body, struct buf *headers)
{
    (void)body;
    const struct capabilities *capabilities = &call->engine->capabilities;
    call->own_id = !call->has_client_id;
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

/* vLLM puts its route's prefix before the client's id, and an index after that of a completion. */
static bool abort_names(const char *id, const struct body *body, struct str header_id)
{
    char *body_id = json_string_dup(body_get(body, BODY_REQUEST_ID));
    struct str own = header_id.ptr ? header_id : str_from(body_id), rest = str_from(id);
    if (!str_skip(&rest, "generate-tokens-") && !str_skip(&rest, "chatcmpl-") && str_skip(&rest, "cmpl-") &&
        rest.len == own.len + strlen("-0") && rest.ptr[own.len] == '-')
        rest.len = own.len;
    bool named = own.len && str_equal(own, rest);
    free(body_id);
    return named;
}

const struct generation_api generation_vllm = {
    .dialect = {.default_max_tokens = {[ROUTE_COMPLETIONS] = 16},
                .experts_start_field = BODY_EXPERTS_PROMPT_START,
                .seeds_by_index = true,
                .hides_partial_characters = true,
                .nulls_absent_fields = true},
    .address = address,
    .abort_path = "/abort_requests",
    .read_abort = read_abort,
    .abort_names = abort_names,
};
