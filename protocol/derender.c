#include "protocol/derender.h"

#include "base/json/splice.h"
#include "base/json/write.h"
#include "protocol/stop_strings.h"

static size_t count_stops(struct str stops)
{
    size_t count = 0;
    for (struct str rest = stop_strings_of(stops), stop; json_next(&rest, NULL, &stop);)
        count++;
    return count;
}

bool rendered_keeps_state(struct str rendered, struct str stops)
{
    struct str params = json_get(rendered, "sampling_params");
    return json_type_of(params) != JSON_OBJECT || json_given(json_get(params, "structured_outputs")) ||
           json_given(json_get(params, "thinking_token_budget")) ||
           json_given(json_get(params, "repetition_detection")) || json_first(json_get(params, "bad_words")).ptr ||
           count_stops(json_get(params, "stop")) != count_stops(stops);
}

bool rendered_shows_specials(struct str rendered)
{
    return str_is(json_get(json_get(rendered, "sampling_params"), "skip_special_tokens"), "false");
}

static void put_ids(struct buf *out, const char *key, struct str ids)
{
    json_open_array(out, key);
    buf_add_str(out, ids);
    json_close_array(out);
}

static void put_response(struct buf *out, const char *key, struct str ids, enum finish finish, struct str stop_reason)
{
    json_open_object(out, key);
    json_open_array(out, "choices");
    json_open_object(out, NULL);
    json_put_int(out, "index", 0);
    put_ids(out, "token_ids", ids);
    json_put_text(out, "finish_reason", finish_name(finish));
    if (stop_reason.ptr)
        json_put_raw(out, "stop_reason", stop_reason);
    buf_add_text(out, "}]}");
}

void derender_chat_write(const struct body *chat, struct str prompt_ids, struct str output_ids,
                         const struct reply *last, struct buf *out)
{
    json_open_object(out, NULL);
    put_response(out, "generate_response", output_ids, last->finish,
                 json_get(reply_get(last, REPLY_CHOICE), "stop_reason"));
    put_ids(out, "prompt_token_ids", prompt_ids);
    json_put_raw(out, "chat_request", body_get(chat, BODY_ROOT));
    json_close_object(out);
}

bool derender_chat_apply(const struct reply *derendered, const struct reply *last, struct buf *out)
{
    static const enum reply_field parsed[] = {REPLY_MESSAGE, REPLY_FINISH, REPLY_DETAILED_REASONING_TOKENS};
    if (json_type_of(reply_get(derendered, REPLY_MESSAGE)) != JSON_OBJECT || derendered->finish != last->finish ||
        !last->at[REPLY_MESSAGE].end)
        return false;
    struct splice splice = {0};
    for (size_t i = 0; i < COUNT_OF(parsed); i++)
        if (last->at[parsed[i]].end && derendered->at[parsed[i]].end)
            buf_add_str(splice_replace(&splice, last->at[parsed[i]]), reply_get(derendered, parsed[i]));
    splice_apply(&splice, last->text, out);
    splice_free(&splice);
    return true;
}

void derender_text_write(const struct str *lists, size_t count, bool skip_special, struct buf *out)
{
    json_open_object(out, NULL);
    json_open_array(out, "generate_responses");
    for (size_t i = 0; i < count; i++)
        put_response(out, NULL, lists[i], FINISH_LENGTH, STR_NONE);
    json_close_array(out);
    json_open_object(out, "completion_request");
    json_put_raw(out, "prompt", STR("[0]"));
    json_put_bool(out, "skip_special_tokens", skip_special);
    buf_add_text(out, "}}");
}
