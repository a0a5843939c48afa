#include "base/json/splice.h"

static struct str added_by(const struct splice *splice, const struct splice_edit *edit)
{
    return str_slice(buf_str(&splice->added), edit->added_start, MIN(edit->added_end, splice->added.len));
}

void splice_free(struct splice *splice)
{
    VEC_FREE(&splice->edits);
    buf_free(&splice->added);
}

void splice_reset(struct splice *splice)
{
    splice->edits.count = splice->added.len = 0;
}

struct buf *splice_replace(struct splice *splice, struct json_span span)
{
    VEC_FOR_EACH (edit, &splice->edits)
        edit->added_end = MIN(edit->added_end, splice->added.len);
    struct splice_edit fresh = {span.start, span.end, splice->added.len, SIZE_MAX, 0};
    struct splice_edit *place = VEC_ADD(&splice->edits, fresh);
    for (; place > splice->edits.items && place[-1].start > span.start; place--)
        *place = place[-1];
    *place = fresh;
    return &splice->added;
}

struct buf *splice_insert(struct splice *splice, size_t at)
{
    return splice_replace(splice, (struct json_span){at, at, 0});
}

struct buf *splice_set(struct splice *splice, struct json_span object, const char *key, struct json_span value)
{
    if (value.end)
        return splice_replace(splice, value);
    bool has_members = object.count > 0;
    VEC_FOR_EACH (edit, &splice->edits)
        has_members |= edit->start == object.end - 1;
    struct buf *out = splice_insert(splice, object.end - 1);
    buf_add_text(out, has_members ? ",\"" : "\"");
    buf_add_text(out, key);
    buf_add_text(out, "\":");
    return out;
}

void splice_remove(struct splice *splice, struct str text, struct json_span value)
{
    if (!value.end)
        return;
    struct str before = str_trim(str_slice(text, 0, (size_t)(json_key_at(text, value).ptr - text.ptr)));
    if (before.ptr[before.len - 1] == ',')
        splice_replace(splice, (struct json_span){(size_t)(before.ptr - text.ptr) + before.len - 1, value.end, 0});
    else
        buf_add_text(splice_replace(splice, value), "null");
}

void splice_leave_gap(struct splice *splice, int gap)
{
    VEC_FOR_EACH (edit, &splice->edits)
        if (edit->added_end == SIZE_MAX)
            edit->gap = gap;
}

void splice_fill(const struct splice *splice, struct str text, void (*fill)(void *arg, int gap, struct buf *out),
                 void *arg, struct buf *out)
{
    size_t at = 0;
    VEC_FOR_EACH (edit, &splice->edits) {
        if (edit->start < at) /* A peer's repeated keys can put an edit inside a span that was replaced. */
            continue;
        buf_add_str(out, str_slice(text, at, edit->start));
        buf_add_str(out, added_by(splice, edit));
        if (edit->gap && fill)
            fill(arg, edit->gap, out);
        at = edit->end;
    }
    buf_add_str(out, str_slice(text, at, text.len));
}

void splice_apply(const struct splice *splice, struct str text, struct buf *out)
{
    splice_fill(splice, text, NULL, NULL, out);
}

size_t splice_parts(struct splice *splice, struct str text, struct str *parts, size_t most)
{
    if (2 * splice->edits.count + 1 > most) {
        struct buf whole = {0};
        splice_apply(splice, text, &whole);
        splice_free(splice);
        splice->added = whole;
        parts[0] = buf_str(&splice->added);
        return 1;
    }
    size_t count = 0, at = 0;
    VEC_FOR_EACH (edit, &splice->edits) {
        if (edit->start < at)
            continue;
        parts[count++] = str_slice(text, at, edit->start);
        parts[count++] = added_by(splice, edit);
        at = edit->end;
    }
    parts[count++] = str_slice(text, at, text.len);
    return count;
}
