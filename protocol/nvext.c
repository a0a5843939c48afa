#include "protocol/nvext.h"

#define WORKER_FIELD "\"worker_id\""

static struct str extra_fields(const struct body *body)
{
    return json_get(body_get(body, BODY_NVEXT), "extra_fields");
}

bool nvext_asks_for_ids(const struct body *body)
{
    return json_array_has(extra_fields(body), STR("completion_token_ids"));
}

bool nvext_is_plain(const struct body *body)
{
    for (struct str rest = json_members(body_get(body, BODY_NVEXT)), key, value; json_next(&rest, &key, &value);)
        if (json_given(value) && !json_string_is(key, "extra_fields") && !json_string_is(key, "cache_salt"))
            return false;
    for (struct str rest = json_elements(extra_fields(body)), name; json_next(&rest, NULL, &name);)
        if (!json_string_is(name, "worker_id") && !json_string_is(name, "completion_token_ids"))
            return false;
    return true;
}

/* A value of the wrong type is left for the frontend to refuse. */
void nvext_ask_for_worker(const struct body *body, struct splice *splice)
{
    struct str nvext = body_get(body, BODY_NVEXT), fields = extra_fields(body);
    struct json_span span = {0};
    if (fields.ptr) {
        span.start = (size_t)(fields.ptr - body->text.ptr);
        span.end = span.start + fields.len;
    }
    if (!json_given(nvext))
        buf_add_text(splice_set(splice, body->at[BODY_ROOT], "nvext", body->at[BODY_NVEXT]),
                     "{\"extra_fields\":[" WORKER_FIELD "]}");
    else if (json_type_of(nvext) == JSON_OBJECT && !json_first(fields).ptr)
        buf_add_text(splice_set(splice, body->at[BODY_NVEXT], "extra_fields", span), "[" WORKER_FIELD "]");
    else if (json_type_of(fields) == JSON_ARRAY && !json_array_has(fields, STR("worker_id")))
        buf_add_text(splice_insert(splice, span.end - 1), "," WORKER_FIELD);
}

enum maker nvext_maker(const struct reply *reply, uint64_t pinned_id)
{
    struct str worker = reply_get(reply, REPLY_WORKER);
    uint64_t decoder, prefiller;
    if (!str_to_u64(json_get(worker, "decode_worker_id"), &decoder))
        return MAKER_UNNAMED;
    if (!str_to_u64(json_get(worker, "prefill_worker_id"), &prefiller))
        prefiller = decoder;
    return decoder == pinned_id && prefiller == pinned_id ? MAKER_PINNED : MAKER_OTHER;
}
