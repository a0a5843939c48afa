#include "protocol/merge.h"

#include "protocol/sse.h"

void merger_free(struct merger *merger)
{
    buf_free(&merger->id);
    buf_free(&merger->created);
    buf_free(&merger->usage_frame);
    splice_free(&merger->splice);
}

static const struct {
    enum reply_field field;
    bool of_prompt; /* It counts once, however many choices the prompt has. */
} figures[] = {{REPLY_PROMPT_TOKENS, true},
               {REPLY_CACHED_TOKENS, true},
               {REPLY_COMPLETION_TOKENS, false},
               {REPLY_REASONING_TOKENS, false},
               {REPLY_DETAILED_REASONING_TOKENS, false}};

static void add_usage(struct merger *merger, const struct reply *reply, bool first_of_prompt)
{
    for (size_t i = 0; i < COUNT_OF(figures); i++)
        if (first_of_prompt || !figures[i].of_prompt)
            merger->usage[figures[i].field] += json_count_or(reply_get(reply, figures[i].field), 0);
}

static void put_figure(struct merger *merger, const struct reply *reply, enum reply_field field, uint64_t value)
{
    if (json_given(reply_get(reply, field)))
        buf_add_u64(splice_replace(&merger->splice, reply->at[field]), value);
}

static void put_usage(struct merger *merger, const struct reply *reply)
{
    const uint64_t *usage = merger->usage;
    for (size_t i = 0; i < COUNT_OF(figures); i++)
        put_figure(merger, reply, figures[i].field, usage[figures[i].field]);
    put_figure(merger, reply, REPLY_TOTAL_TOKENS, usage[REPLY_PROMPT_TOKENS] + usage[REPLY_COMPLETION_TOKENS]);
}

static void add_choice(const struct reply *reply, uint32_t index, struct buf *out)
{
    struct json_span choice = reply->at[REPLY_CHOICE], number = reply->at[REPLY_INDEX];
    if (number.start < choice.start || number.end > choice.end) {
        buf_add_str(out, json_at(reply->text, choice));
        return;
    }
    buf_add_str(out, str_slice(reply->text, choice.start, number.start));
    buf_add_u64(out, index);
    buf_add_str(out, str_slice(reply->text, number.end, choice.end));
}

bool merge_replies(struct merger *merger, const struct buf *replies, uint32_t count, uint32_t n, struct buf *out)
{
    struct reply first, reply;
    if (!reply_read(&first, buf_str(&replies[0]), NULL, false))
        return false;
    bool as_array = first.at[REPLY_META].end != 0; /* SGLang's /generate answers with a list of replies. */
    if (!as_array && !first.at[REPLY_CHOICES].end)
        return false;
    struct buf *list = as_array ? out : splice_replace(&merger->splice, first.at[REPLY_CHOICES]);
    for (uint32_t i = 0; i < count; i++) {
        buf_add_char(list, i ? ',' : '[');
        if (as_array) {
            buf_add_str(list, buf_str(&replies[i]));
            continue;
        }
        if (!reply_read(&reply, buf_str(&replies[i]), NULL, false) || reply.at[REPLY_CHOICES].count != 1)
            return false;
        add_choice(&reply, i, list);
        add_usage(merger, &reply, i % n == 0);
    }
    buf_add_char(list, ']');
    if (!as_array) {
        put_usage(merger, &first);
        splice_apply(&merger->splice, first.text, out);
    }
    return true;
}

static void put_first(struct merger *merger, const struct reply *reply, enum reply_field field, struct buf *first)
{
    if (!first->len)
        buf_add_str(first, reply_get(reply, field));
    else if (reply->at[field].end)
        buf_add_str(splice_replace(&merger->splice, reply->at[field]), buf_str(first));
}

static void add_frame(struct merger *merger, const struct reply *reply, struct buf *out)
{
    if (!reply->at[REPLY_META].end) { /* SGLang's /generate gives each choice an id of its own. */
        put_first(merger, reply, REPLY_ID, &merger->id);
        put_first(merger, reply, REPLY_CREATED, &merger->created);
    }
    buf_add_text(out, "data: ");
    splice_apply(&merger->splice, reply->text, out);
    buf_add_text(out, "\n\n");
}

void merge_frame(struct merger *merger, uint32_t index, uint32_t n, struct str frame, struct buf *out)
{
    struct str data = sse_data(frame);
    struct reply reply;
    splice_reset(&merger->splice);
    if (str_is(data, "[DONE]")) {
        merger->saw_done = true;
    } else if (json_type_of(data) != JSON_OBJECT || !reply_read(&reply, data, NULL, true)) {
        buf_add_str(out, frame);
    } else if (!reply.at[REPLY_CHOICES].count && json_given(reply_get(&reply, REPLY_USAGE))) {
        add_usage(merger, &reply, index % n == 0);
        merger->usage_frame.len = 0;
        buf_add_str(&merger->usage_frame, data);
    } else {
        if (reply.at[REPLY_META].end || reply.at[REPLY_INDEX].end)
            buf_add_u64(splice_set(&merger->splice, reply.at[REPLY_ROOT], "index", reply.at[REPLY_INDEX]), index);
        add_frame(merger, &reply, out);
    }
}

void merge_end(struct merger *merger, struct buf *out)
{
    struct reply reply;
    splice_reset(&merger->splice);
    if (merger->usage_frame.len && reply_read(&reply, buf_str(&merger->usage_frame), NULL, true)) {
        put_usage(merger, &reply);
        add_frame(merger, &reply, out);
    }
    if (merger->saw_done)
        buf_add_text(out, SSE_DONE_FRAME);
}
