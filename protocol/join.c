#include "protocol/join.h"

#include "base/json/write.h"

#include <stdlib.h>

#define LARGE_REPLY_BYTES (4 * MIB)

enum part { MIDDLE, CUT, LAST };

/* Arrays with an element for each token, and where one goes if a call that made no token has left it out. */
static const struct list_rule {
    enum reply_field field, home;
    const char *key;
} lists[] = {
    {REPLY_TOKEN_IDS, REPLY_CHOICE, "token_ids"},
    {REPLY_OUTPUT_IDS, REPLY_ROOT, "output_ids"},
    {REPLY_NVEXT_IDS, REPLY_NVEXT, "completion_token_ids"},
    {REPLY_SAMPLING_MASK, REPLY_CHOICE, "sampling_mask"},
    {REPLY_CONTENT_LOGPROBS, REPLY_LOGPROBS, "content"},
    {REPLY_TOKENS, REPLY_LOGPROBS, "tokens"},
    {REPLY_TOKEN_LOGPROBS, REPLY_LOGPROBS, "token_logprobs"},
    {REPLY_TOP_LOGPROBS, REPLY_LOGPROBS, "top_logprobs"},
    {REPLY_TEXT_OFFSETS, REPLY_LOGPROBS, "text_offset"},
    {REPLY_OUTPUT_LOGPROBS, REPLY_META, "output_token_logprobs"},
    {REPLY_OUTPUT_TOP_LOGPROBS, REPLY_META, "output_top_logprobs"},
    {REPLY_OUTPUT_IDS_LOGPROBS, REPLY_META, "output_token_ids_logprobs"},
};

/* These describe the request, and a later call would describe its longer prompt. */
static const enum reply_field from_first_call[] = {REPLY_ID,
                                                   REPLY_CREATED,
                                                   REPLY_PROMPT_IDS,
                                                   REPLY_PREFILL_VERSIONS,
                                                   REPLY_INPUT_LOGPROBS,
                                                   REPLY_INPUT_TOP_LOGPROBS,
                                                   REPLY_INPUT_IDS_LOGPROBS};
static const enum reply_field token_counts[] = {REPLY_COMPLETION_TOKENS, REPLY_LOGPROBS_LENGTH, REPLY_FINISH_LENGTH};
static const enum reply_field sums[] = {REPLY_RETRACTIONS, REPLY_LATENCY, REPLY_REASONING_TOKENS,
                                        REPLY_DETAILED_REASONING_TOKENS};

struct joiner *joiner_new(uint32_t prompt_tokens)
{
    struct joiner *j = mem_zalloc(sizeof *j);
    j->prompt_tokens = prompt_tokens;
    return j;
}

void joiner_free(struct joiner *j)
{
    if (!j)
        return;
    for (size_t i = 0; i < REPLY_FIELDS; i++)
        buf_free(&j->kept[i]);
    buf_free(&j->ids);
    buf_free(&j->latest_spans);
    buf_free(&j->latest_frame);
    text_join_free(&j->text_join);
    experts_free(&j->experts);
    VEC_FREE(&j->unknown);
    free(j->unjoined);
    splice_free(&j->splice);
    free(j);
}

static enum reply_field text_field(const struct joiner *j)
{
    return j->style.joins_content ? REPLY_DELTA : REPLY_TEXT;
}

struct str joiner_text_of(const struct joiner *j, const struct reply *message)
{
    return reply_get(message, text_field(j));
}

static bool strips_prompt_ids(const struct joiner *j)
{
    return j->style.strip_ids && !j->style.keep_prompt_ids;
}

static void add_elements(struct buf *list, struct str elements, bool after_some)
{
    if (after_some && elements.len)
        buf_add_char(list, ',');
    buf_add_str(list, elements);
}

/* Adds the message's elements of one list, as the client is to see them. */
static void add_own_elements(const struct joiner *j, const struct reply *message, enum reply_field field,
                             bool after_some, struct buf *out)
{
    struct str rest = json_elements(reply_get(message, field));
    if (field != REPLY_TEXT_OFFSETS || !j->earlier[field]) {
        add_elements(out, rest, after_some);
        return;
    }
    for (struct str offset; json_next(&rest, NULL, &offset); after_some = true) {
        buf_add(out, ",", after_some);
        int64_t at = -1;
        json_to_i64(offset, &at);
        buf_add_i64(out, at < 0 ? at : (int64_t)((uint64_t)at + (uint64_t)j->earlier[field]));
    }
}

static void add_joined_list(const struct joiner *j, const struct reply *message, enum reply_field field,
                            struct buf *out)
{
    buf_add_char(out, '[');
    buf_add_str(out, buf_str(&j->kept[field]));
    add_own_elements(j, message, field, j->kept[field].len > 0, out);
    buf_add_char(out, ']');
}

static bool needs_joining(const struct joiner *j, const struct reply *message, enum reply_field field)
{
    bool shifted = field == REPLY_TEXT_OFFSETS && j->earlier[field] && message->at[field].count;
    return (j->kept[field].len || shifted) && !(field == REPLY_TOKEN_IDS && j->style.strip_ids);
}

/* The field's new value is long, so fill_gap() writes it straight into the result. */
static void replace_later(struct joiner *j, const struct reply *message, enum reply_field field)
{
    splice_replace(&j->splice, message->at[field]);
    splice_leave_gap(&j->splice, (int)field);
}

static void edit_lists(struct joiner *j, const struct reply *message)
{
    bool homeless = message->at[REPLY_LOGPROBS].end && json_type_of(reply_get(message, REPLY_LOGPROBS)) != JSON_OBJECT;
    bool makes_logprobs = false;
    for (const struct list_rule *rule = lists; rule < lists + COUNT_OF(lists); rule++) {
        if (!needs_joining(j, message, rule->field))
            continue;
        if (rule->home == REPLY_LOGPROBS && homeless) {
            makes_logprobs = true;
        } else if (json_type_of(reply_get(message, rule->home)) == JSON_OBJECT) {
            splice_set(&j->splice, message->at[rule->home], rule->key, message->at[rule->field]);
            splice_leave_gap(&j->splice, (int)rule->field);
        }
    }
    if (makes_logprobs)
        replace_later(j, message, REPLY_LOGPROBS);
}

static void drop(struct joiner *j, const struct reply *message, enum reply_field field, bool as_null)
{
    if (!json_given(reply_get(message, field)))
        return;
    if (as_null)
        buf_add_text(splice_replace(&j->splice, message->at[field]), "null");
    else
        splice_remove(&j->splice, message->text, message->at[field]);
}

/*
 * Adds spans of versions, moved along by `shift` tokens, to `list`. One that continues the last is merged with it, and
 * what lies beyond the call's first `tokens` is left out.
 */
static void add_version_spans(struct buf *list, struct str spans, uint32_t shift, uint32_t tokens)
{
    for (struct str rest = json_elements(spans), span; json_next(&rest, NULL, &span);) {
        struct str version = json_get(span, "version"), last = STR_NONE;
        for (struct str earlier = buf_str(list); json_next(&earlier, NULL, &last);)
            continue;
        uint64_t start = (uint64_t)json_count_or(json_get(span, "start"), 0) + shift;
        uint64_t end = (uint64_t)MIN(json_count_or(json_get(span, "end"), 0), tokens) + shift;
        if (end <= start && list->len)
            continue;
        if (start == shift) /* A call that was lost gave no spans, and ran on the weights that continue it. */
            start = json_count_or(json_get(last, "end"), 0);
        if (last.ptr && str_equal(json_get(last, "version"), version)) {
            start = json_count_or(json_get(last, "start"), 0);
            list->len -= last.len;
        }
        json_open_object(list, NULL);
        json_put_raw(list, "version", version.ptr ? version : STR("null"));
        json_put_int(list, "start", (int64_t)start);
        json_put_int(list, "end", (int64_t)end);
        json_close_object(list);
    }
}

/* Where a field goes that describes the whole sample, if the message has left it out. */
static struct buf *set_beside_tokens(struct joiner *j, const struct reply *message, const char *key,
                                     enum reply_field field)
{
    enum reply_field home = json_type_of(reply_get(message, REPLY_META)) == JSON_OBJECT     ? REPLY_META
                            : json_type_of(reply_get(message, REPLY_CHOICE)) == JSON_OBJECT ? REPLY_CHOICE
                                                                                            : REPLY_ROOT;
    return splice_set(&j->splice, message->at[home], key, message->at[field]);
}

/* A last call that made no token ran on weights which have no part in the sample. */
static bool ends_with_no_token(const struct joiner *j, const struct reply *message, enum part part)
{
    return part == LAST && j->held_tokens && !j->made_tokens && message->finish;
}

static void edit_versions(struct joiner *j, const struct reply *message, enum part part)
{
    bool idle = ends_with_no_token(j, message, part);
    if (idle && message->at[REPLY_VERSION].end && j->kept[REPLY_VERSION].len)
        buf_add_str(splice_replace(&j->splice, message->at[REPLY_VERSION]), buf_str(&j->kept[REPLY_VERSION]));
    if (!message->at[REPLY_VERSION_SPANS].count && !(idle && j->kept[REPLY_VERSION_SPANS].len))
        return;
    struct buf spans = {0};
    buf_add_str(&spans, buf_str(&j->kept[REPLY_VERSION_SPANS]));
    add_version_spans(&spans, reply_get(message, REPLY_VERSION_SPANS), j->held_tokens, UINT32_MAX);
    buf_printf(set_beside_tokens(j, message, "weight_versions", REPLY_VERSION_SPANS), "[%s]", buf_text(&spans));
    buf_free(&spans);
}

/* The count of cached tokens and its details come from one call, even where that call left one of them out. */
static void edit_cache_figures(struct joiner *j, const struct reply *message)
{
    struct json_span count = message->at[REPLY_CACHED_TOKENS], details = message->at[REPLY_CACHED_DETAILS];
    const struct buf *kept_count = &j->kept[REPLY_CACHED_TOKENS], *kept_details = &j->kept[REPLY_CACHED_DETAILS];
    if (!j->has_cache_figures)
        return;
    if (details.end && kept_details->len)
        buf_add_str(splice_replace(&j->splice, details), buf_str(kept_details));
    else
        splice_remove(&j->splice, message->text, details);
    bool inside_details = count.start > details.start && count.end < details.end;
    if (count.end && !inside_details && kept_count->len)
        buf_add_str(splice_replace(&j->splice, count), buf_str(kept_count));
}

static uint32_t first_ignored_stop(const struct joiner *j, const struct reply *message)
{
    uint32_t own = json_count_or(json_get(reply_get(message, REPLY_IGNORED_STOP), "position"), 0);
    return j->ignored_stop ? j->ignored_stop : own && own <= j->made_tokens ? j->held_tokens + own : 0;
}

/* Derendering has counted the reasoning tokens of all calls. */
static bool is_counted_afresh(const struct joiner *j, size_t field)
{
    return j->style.is_parsed && j->made_tokens && field == REPLY_DETAILED_REASONING_TOKENS;
}

static void edit_continuation(struct joiner *j, const struct reply *message, enum part part)
{
    const struct json_span *at = message->at;
    edit_lists(j, message);
    for (size_t i = 0; i < COUNT_OF(from_first_call); i++) {
        enum reply_field field = from_first_call[i];
        if (at[field].end && j->kept[field].len &&
            (field != REPLY_PROMPT_IDS || (j->style.cumulative && !strips_prompt_ids(j))))
            replace_later(j, message, field);
    }
    if (j->style.is_parsed && at[REPLY_MESSAGE].end && ends_with_no_token(j, message, part))
        replace_later(j, message, REPLY_MESSAGE);
    if (at[REPLY_PROMPT_TOKENS].end && (j->held_tokens || !j->style.prompt_is_text))
        buf_add_u64(splice_replace(&j->splice, at[REPLY_PROMPT_TOKENS]), j->prompt_tokens);
    for (size_t i = 0; i < COUNT_OF(token_counts); i++)
        if (at[token_counts[i]].end && !(token_counts[i] == REPLY_FINISH_LENGTH && part == CUT))
            buf_add_u64(splice_replace(&j->splice, at[token_counts[i]]),
                        (uint64_t)j->held_tokens + json_count_or(reply_get(message, token_counts[i]), 0));
    for (size_t i = 0; i < COUNT_OF(sums); i++) {
        double sum = j->earlier[sums[i]] + json_number_or(reply_get(message, sums[i]), 0);
        if (at[sums[i]].end && !is_counted_afresh(j, sums[i]) && j->earlier[sums[i]] > 0 && sum < 1e15 && sum >= 0)
            buf_printf(splice_replace(&j->splice, at[sums[i]]), "%.15g", sum);
    }
    if (part == LAST && at[REPLY_IGNORED_STOP].end && first_ignored_stop(j, message))
        buf_printf(splice_replace(&j->splice, at[REPLY_IGNORED_STOP]), "{\"position\":%u}",
                   first_ignored_stop(j, message));
    edit_cache_figures(j, message);
    edit_versions(j, message, part);
    bool shows_experts =
        experts_given(reply_get(message, REPLY_EXPERTS)) ? j->call_gave_experts : ends_with_no_token(j, message, part);
    if (part == LAST && j->experts.until && shows_experts) {
        set_beside_tokens(j, message, "routed_experts", REPLY_EXPERTS);
        splice_leave_gap(&j->splice, REPLY_EXPERTS);
    }
}

struct gaps {
    struct joiner *joiner;
    const struct reply *message;
    struct str text;
    bool and_own_text;
};

static void add_logprobs(const struct joiner *j, const struct reply *message, struct buf *out)
{
    buf_add_char(out, '{');
    for (const struct list_rule *rule = lists; rule < lists + COUNT_OF(lists); rule++) {
        if (rule->home == REPLY_LOGPROBS && needs_joining(j, message, rule->field)) {
            json_key(out, rule->key);
            add_joined_list(j, message, rule->field, out);
        }
    }
    buf_add_char(out, '}');
}

static void fill_gap(void *arg, int field, struct buf *out)
{
    const struct gaps *gaps = arg;
    struct joiner *j = gaps->joiner;
    bool is_list = false;
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        is_list |= (int)lists[i].field == field;
    if (is_list) {
        add_joined_list(j, gaps->message, (enum reply_field)field, out);
    } else if (field == REPLY_LOGPROBS) {
        add_logprobs(j, gaps->message, out);
    } else if (field == REPLY_EXPERTS) {
        experts_write(&j->experts, !gaps->message->is_frame, out);
    } else if (field == (int)text_field(j)) {
        struct str own = joiner_text_of(j, gaps->message);
        json_quote(out, gaps->text);
        if (gaps->and_own_text) {
            out->len--;
            buf_add_str(out, str_slice(own, 1, own.len));
        }
    } else {
        buf_add_str(out, buf_str(&j->kept[field]));
    }
}

/* The result gets its room at once, since growing it would copy it. Escapes and base64 make it longer than its parts.
 */
static void reserve_joined(struct joiner *j, const struct reply *message, struct buf *out)
{
    size_t bytes = message->text.len;
    for (size_t i = 0; i < JOINER_BUFFERS; i++)
        bytes += joiner_buffer(j, i)->len;
    if (bytes > LARGE_REPLY_BYTES) /* The pieces and the growing lists have left as much again behind. */
        mem_trim();
    buf_reserve(out, bytes + bytes / 2);
}

/* `text`, unless absent, replaces the message's own; `and_own_text` puts its own after that. */
static void edit(struct joiner *j, const struct reply *message, enum part part, struct str text, bool and_own_text,
                 struct buf *out)
{
    splice_reset(&j->splice);
    if (j->continuing)
        edit_continuation(j, message, part);
    if (j->style.strip_ids)
        drop(j, message, REPLY_TOKEN_IDS, j->style.nulls_absent);
    if (strips_prompt_ids(j) || (j->continuing && !j->style.cumulative))
        drop(j, message, REPLY_PROMPT_IDS,
             j->style.nulls_absent && (message->at[REPLY_TEXT].end || message->at[REPLY_MESSAGE].end));
    if (part == CUT) {
        drop(j, message, REPLY_FINISH, true);
        drop(j, message, REPLY_EXPERTS, j->style.nulls_absent);
        drop(j, message, REPLY_FINGERPRINT, false);
    }
    if (text.ptr && json_type_of(joiner_text_of(j, message)) == JSON_STRING)
        replace_later(j, message, text_field(j));
    splice_fill(&j->splice, message->text, fill_gap, &(struct gaps){j, message, text, and_own_text}, out);
}

static double count_characters(struct str text)
{
    size_t count = 0;
    for (size_t i = 0; i < text.len; i++)
        count += (text.ptr[i] & 0xc0) != 0x80;
    return (double)count;
}

/* vLLM counts each token's offset in characters of the tokens before it. */
static void note_next_offset(struct joiner *j, const struct reply *message)
{
    uint32_t offset = json_count_or(json_last(reply_get(message, REPLY_TEXT_OFFSETS)), UINT32_MAX);
    if (offset == UINT32_MAX)
        return;
    struct buf token = {0};
    json_decode(json_last(reply_get(message, REPLY_TOKENS)), &token);
    j->latest[REPLY_TEXT_OFFSETS] = offset + count_characters(buf_str(&token));
    buf_free(&token);
}

static void keep_ids(struct joiner *j, const struct reply *message)
{
    enum reply_field field = reply_ids_field(message);
    add_elements(&j->ids, json_elements(reply_get(message, field)), j->ids.len > 0);
    j->made_tokens += (uint32_t)message->at[field].count;
    j->has_text |= json_type_of(joiner_text_of(j, message)) == JSON_STRING;
    if (j->style.prompt_is_text && !j->held_tokens && message->at[REPLY_PROMPT_IDS].count) {
        j->prompt_tokens = (uint32_t)message->at[REPLY_PROMPT_IDS].count;
        j->prompt_counted = true;
    }
}

static void keep_latest(struct buf *kept, struct str value)
{
    kept->len = 0;
    buf_add_str(kept, value);
}

/* A stream may give its figures after its last token. */
static void keep_figures(struct joiner *j, const struct reply *message)
{
    for (size_t i = 0; i < COUNT_OF(sums); i++)
        j->latest[sums[i]] = json_number_or(reply_get(message, sums[i]), j->latest[sums[i]]);
    if (!j->held_tokens && (message->at[REPLY_PROMPT_TOKENS].end || message->at[REPLY_CACHED_TOKENS].end)) {
        keep_latest(&j->kept[REPLY_CACHED_TOKENS], reply_get(message, REPLY_CACHED_TOKENS));
        keep_latest(&j->kept[REPLY_CACHED_DETAILS], reply_get(message, REPLY_CACHED_DETAILS));
        j->has_cache_figures = true;
    }
    if (message->at[REPLY_VERSION_SPANS].count)
        keep_latest(&j->latest_spans, reply_get(message, REPLY_VERSION_SPANS));
    if (j->made_tokens && message->at[REPLY_VERSION].end)
        keep_latest(&j->kept[REPLY_VERSION], reply_get(message, REPLY_VERSION));
}

/* Keeps what later messages need of this one, other than its ids and its text. */
static void keep_rest(struct joiner *j, const struct reply *message)
{
    for (size_t i = 0; j->style.cumulative && i < COUNT_OF(lists); i++)
        add_own_elements(j, message, lists[i].field, j->kept[lists[i].field].len > 0, &j->kept[lists[i].field]);
    for (size_t i = 0; !j->held_tokens && i < COUNT_OF(from_first_call); i++)
        if (!j->kept[from_first_call[i]].len)
            buf_add_str(&j->kept[from_first_call[i]], reply_get(message, from_first_call[i]));
    keep_figures(j, message);
    if (j->style.is_parsed && j->made_tokens)
        keep_latest(&j->kept[REPLY_MESSAGE], reply_get(message, REPLY_MESSAGE));
    j->ignored_stop = first_ignored_stop(j, message);
    note_next_offset(j, message);
    j->heard = true;
}

static void keep_frame(struct joiner *j, const struct reply *frame)
{
    keep_ids(j, frame);
    text_join_add(&j->text_join, reply_get(frame, REPLY_TEXT));
    keep_rest(j, frame);
}

static struct call_size size_of_call(const struct joiner *j)
{
    uint32_t made = j->made_tokens + j->surplus_tokens;
    return (struct call_size){made, j->prompt_tokens + j->held_tokens + made};
}

/* A row must come from the pass that sampled its token. A later call's prefill can route that token otherwise. */
static void keep_experts(struct joiner *j, const struct reply *message, bool cut)
{
    struct str value = reply_get(message, REPLY_EXPERTS);
    if (!(cut || j->held_tokens) || j->call_gave_experts)
        return;
    struct experts_range range = {j->style.experts_from, size_of_call(j).sequence_tokens - 1, j->surplus_tokens};
    if (!j->made_tokens || range.until - range.surplus <= range.asked_from) { /* It owes no row. */
        j->call_gave_experts = true;
        return;
    }
    j->call_gave_experts = experts_given(value) && !j->experts_skipped && experts_keep(&j->experts, value, range);
    bool expected = experts_given(value) || (j->experts.until && j->style.cumulative);
    if (expected && !j->call_gave_experts && !j->unjoined)
        j->unjoined = mem_strdup("routed_experts");
}

/* A stream of deltas passes each call's own fields on, so it loses none. */
static void watch_unknown_fields(struct joiner *j, const struct reply *last, bool cut)
{
    if (j->style.cumulative && !j->unjoined && (cut ? j->made_tokens : j->held_tokens))
        j->unjoined = unknown_fields_find_growing(&j->unknown, last, size_of_call(j));
}

void joiner_drop_tokens(struct joiner *j, const struct reply *last, uint32_t count, struct buf *out)
{
    splice_reset(&j->splice);
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        struct json_span list = last->at[lists[i].field];
        struct str rest = json_elements(json_at(last->text, list)), element;
        if (!rest.len)
            continue;
        size_t kept_until = list.start + 1;
        for (size_t k = count; k < list.count && json_next(&rest, NULL, &element); k++)
            kept_until = (size_t)(element.ptr - last->text.ptr) + element.len;
        splice_replace(&j->splice, (struct json_span){kept_until, list.end - 1, 0});
    }
    for (size_t i = 0; i < COUNT_OF(token_counts); i++) {
        uint32_t before = json_count_or(reply_get(last, token_counts[i]), 0);
        if (before >= count)
            buf_add_u64(splice_replace(&j->splice, last->at[token_counts[i]]), before - count);
    }
    splice_apply(&j->splice, last->text, out);
    j->surplus_tokens = count;
}

void joiner_frame(struct joiner *j, const struct reply *frame, struct buf *out)
{
    struct str before = j->style.cumulative ? buf_str(&j->text_join.text) : STR("");
    edit(j, frame, MIDDLE, before.len || j->text_join.open ? before : STR_NONE, !j->text_join.open, out);
    if (j->style.cumulative)
        keep_latest(&j->latest_frame, frame->text);
    else
        keep_frame(j, frame);
}

void joiner_close(struct joiner *j, const struct reply *last, bool cut, struct str detokenised, struct buf *out)
{
    size_t from = j->style.cumulative ? 0 : j->text_join.text.len;
    keep_ids(j, last);
    keep_experts(j, last, cut);
    watch_unknown_fields(j, last, cut);
    text_join_close(&j->text_join, joiner_text_of(j, last), detokenised, cut || j->style.hides_partial_characters,
                    j->ids.len);
    if (j->trims_text)
        j->text_join.text.len = MIN(j->text_join.text.len, j->text_bytes);
    struct str text = str_slice(buf_str(&j->text_join.text), from, j->text_join.text.len);
    if (!cut)
        buf_free(&j->ids);
    if (out && j->style.cumulative)
        reserve_joined(j, last, out);
    if (out)
        edit(j, last, cut ? CUT : LAST, cut || j->continuing ? text : STR_NONE, false, out);
    if (cut)
        keep_rest(j, last);
}

void joiner_trailer(struct joiner *j, const struct reply *frame, struct buf *out)
{
    keep_experts(j, frame, !out);
    if (out)
        edit(j, frame, LAST, STR_NONE, false, out);
    else
        keep_figures(j, frame);
}

uint32_t joiner_end_call(struct joiner *j)
{
    uint32_t made = j->made_tokens;
    if (made)
        add_version_spans(&j->kept[REPLY_VERSION_SPANS], buf_str(&j->latest_spans), j->held_tokens, made);
    for (size_t i = 0; i < REPLY_FIELDS; i++) {
        j->earlier[i] = j->latest[i] + (is_counted_afresh(j, i) ? 0 : j->earlier[i]);
        j->latest[i] = 0;
    }
    if (j->style.offsets_by_text)
        j->earlier[REPLY_TEXT_OFFSETS] = count_characters(buf_str(&j->text_join.text));
    j->held_tokens += made;
    /* A call that was cut before its first token may not have read the prompt, and the next has the same one. */
    for (size_t i = 0; !j->held_tokens && i < COUNT_OF(from_first_call); i++)
        if (from_first_call[i] != REPLY_ID && from_first_call[i] != REPLY_CREATED)
            j->kept[from_first_call[i]].len = 0;
    j->has_cache_figures &= j->held_tokens > 0;
    j->experts_skipped |= made && !j->call_gave_experts;
    j->continuing |= j->heard;
    j->call_gave_experts = false;
    j->made_tokens = j->surplus_tokens = 0;
    j->latest_spans.len = j->latest_frame.len = 0;
    return made;
}

uint32_t joiner_break(struct joiner *j)
{
    struct reply frame;
    if (j->latest_frame.len && reply_read(&frame, buf_str(&j->latest_frame), NULL, true))
        keep_frame(j, &frame);
    if (j->has_text && (j->made_tokens || j->text_join.open))
        text_join_break(&j->text_join);
    j->call_gave_experts = true; /* They died with the engine, and the record counts that as a redraw. */
    return joiner_end_call(j);
}

uint32_t joiner_made_with(const struct joiner *j, const struct reply *last)
{
    return j->made_tokens + (uint32_t)last->at[reply_ids_field(last)].count;
}

void joiner_window(const struct joiner *j, const struct reply *last, bool without_final_id, struct buf *out)
{
    size_t start = out->len;
    struct str earlier = str_slice(buf_str(&j->ids), j->text_join.window_ids_at, j->ids.len);
    str_skip(&earlier, ",");
    buf_add_str(out, earlier);
    add_elements(out, json_elements(reply_get(last, reply_ids_field(last))), earlier.len > 0);
    if (without_final_id && out->len > start) {
        const char *comma = memrchr(out->ptr + start, ',', out->len - start);
        out->len = comma ? (size_t)(comma - out->ptr) : start;
    }
}

/* The last `*count` elements of a list of ids. Takes their number off `*count`. */
static struct str last_ids(struct str ids, size_t *count)
{
    size_t start = ids.len;
    for (; start && *count; --*count) {
        const char *comma = memrchr(ids.ptr, ',', start - 1);
        start = comma ? (size_t)(comma - ids.ptr) + 1 : 0;
    }
    return start < ids.len ? str_slice(ids, start, ids.len) : STR("");
}

void joiner_tail(const struct joiner *j, const struct reply *last, size_t count, struct buf *out)
{
    struct str own = last_ids(json_elements(reply_get(last, reply_ids_field(last))), &count);
    struct str earlier = last_ids(buf_str(&j->ids), &count);
    buf_add_str(out, earlier);
    add_elements(out, own, earlier.len > 0);
}

void joiner_preview_text(const struct joiner *j, const struct reply *last, struct str detokenised,
                         struct text_join *joined)
{
    text_join_copy(&j->text_join, joined);
    text_join_close(joined, joiner_text_of(j, last), detokenised, true, 0);
}
