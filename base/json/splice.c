#include "base/json/splice.h"

struct edit {
    size_t start, end;             /* in the text */
    size_t added_start, added_end; /* SIZE_MAX for the end of the one that is being written */
};

static size_t edit_count(const struct splice *splice)
{
    return splice->edits.len / sizeof(struct edit);
}

static struct edit *edit_at(const struct splice *splice, size_t index)
{
    return (struct edit *)splice->edits.ptr + index;
}

static struct str added_by(const struct splice *splice, const struct edit *edit)
{
    return str_slice(buf_str(&splice->added), edit->added_start, MIN(edit->added_end, splice->added.len));
}

void splice_free(struct splice *splice)
{
    buf_free(&splice->edits);
    buf_free(&splice->added);
}

void splice_reset(struct splice *splice)
{
    splice->edits.len = splice->added.len = 0;
}

struct buf *splice_replace(struct splice *splice, struct json_span span)
{
    size_t at = edit_count(splice);
    for (size_t i = 0; i < at; i++)
        edit_at(splice, i)->added_end = MIN(edit_at(splice, i)->added_end, splice->added.len);
    buf_reserve(&splice->edits, sizeof(struct edit));
    splice->edits.len += sizeof(struct edit);
    for (; at > 0 && edit_at(splice, at - 1)->start > span.start; at--)
        *edit_at(splice, at) = *edit_at(splice, at - 1);
    *edit_at(splice, at) = (struct edit){span.start, span.end, splice->added.len, SIZE_MAX};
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
    for (size_t i = 0; i < edit_count(splice); i++)
        has_members |= edit_at(splice, i)->start == object.end - 1;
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

void splice_apply(const struct splice *splice, struct str text, struct buf *out)
{
    size_t at = 0;
    for (size_t i = 0; i < edit_count(splice); i++) {
        const struct edit *edit = edit_at(splice, i);
        if (edit->start < at) /* inside a span that was replaced, as a peer's repeated keys can bring about */
            continue;
        buf_add_str(out, str_slice(text, at, edit->start));
        buf_add_str(out, added_by(splice, edit));
        at = edit->end;
    }
    buf_add_str(out, str_slice(text, at, text.len));
}

size_t splice_parts(struct splice *splice, struct str text, struct str *parts, size_t most)
{
    if (2 * edit_count(splice) + 1 > most) {
        struct buf whole = {0};
        splice_apply(splice, text, &whole);
        splice_free(splice);
        splice->added = whole;
        parts[0] = buf_str(&splice->added);
        return 1;
    }
    size_t count = 0, at = 0;
    for (size_t i = 0; i < edit_count(splice); i++) {
        const struct edit *edit = edit_at(splice, i);
        if (edit->start < at)
            continue;
        parts[count++] = str_slice(text, at, edit->start);
        parts[count++] = added_by(splice, edit);
        at = edit->end;
    }
    parts[count++] = str_slice(text, at, text.len);
    return count;
}
