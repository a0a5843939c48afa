#include "protocol/merge.h"

#include "protocol/sse.h"

void merger_free(struct merger *merger)
{
    buf_free(&merger->id);
    buf_free(&merger->created);
    buf_free(&merger->usage_frame);
    buf_free(&merger->envelope);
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

void merge_part(struct merger *merger, uint32_t index, uint32_t n, struct str text, struct buf *out)
{
    struct reply reply;
    buf_reserve(out, text.len + 16);
    buf_add(out, ",", index > 0);
    bool readable = merger->shape != MERGING_LIST && reply_read(&reply, text, NULL, false);
    if (readable && merger->shape == MERGING_NOTHING_YET) /* SGLang's /generate answers with a list of replies. */
        merger->shape = reply.at[REPLY_META].end ? MERGING_LIST : MERGING_CHOICES;
    if (merger->shape == MERGING_LIST) {
        buf_add_str(out, text);
        return;
    }
    if (!readable || reply.at[REPLY_CHOICES].count != 1) {
        merger->shape = MERGING_FAILED;
        return;
    }
    add_choice(&reply, index, out);
    add_usage(merger, &reply, index % n == 0);
    if (index == 0) {
        buf_add_text(splice_replace(&merger->splice, reply.at[REPLY_CHOICES]), "[]");
        splice_apply(&merger->splice, text, &merger->envelope);
    }
}

static void note_length(void *length, int gap, struct buf *out)
{
    (void)gap;
    *(size_t *)length = out->len;
}

bool merge_envelope(struct merger *merger, struct buf *out, size_t *parts_at)
{
    struct reply first;
    if (merger->shape == MERGING_LIST) {
        buf_add_text(out, "[]");
        *parts_at = out->len - 1;
        return true;
    }
    if (merger->shape != MERGING_CHOICES || !reply_read(&first, buf_str(&merger->envelope), NULL, false))
        return false;
    splice_reset(&merger->splice);
    splice_insert(&merger->splice, first.at[REPLY_CHOICES].start + 1);
    splice_leave_gap(&merger->splice, REPLY_CHOICES);
    put_usage(merger, &first);
    splice_fill(&merger->splice, first.text, note_length, parts_at, out);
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
