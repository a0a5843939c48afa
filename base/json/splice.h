/* Changes a few spans of a JSON text and leaves every other byte alone. All zeros is no change. */
#pragma once

#include "base/json/json.h"
#include "base/vec.h"

struct splice_edit {
    size_t start, end;             /* This span of the text is replaced. */
    size_t added_start, added_end; /* This span of `added` replaces it. It ends at SIZE_MAX while it is written. */
    int gap;                       /* Unless this is 0, more text follows, which splice_fill() asks for. */
};

struct splice {
    VEC(struct splice_edit) edits; /* These are in order of position. */
    struct buf added;              /* This holds the new text of all edits. */
};

void splice_free(struct splice *splice);

/* Forgets the edits, and keeps the memory. */
void splice_reset(struct splice *splice);

/* An edit returns a buffer to append the new text to, until the next edit. Edits must not overlap. */
struct buf *splice_replace(struct splice *splice, struct json_span span);
struct buf *splice_insert(struct splice *splice, size_t at);

/* Replaces the `value` of an object's member or, if that is absent, adds the member at the end. */
struct buf *splice_set(struct splice *splice, struct json_span object, const char *key, struct json_span value);

/* Removes the member whose value lies at `value`, if there is one. The first member of an object becomes null. */
void splice_remove(struct splice *splice, struct str text, struct json_span value);

/* Lets the last edit's text end with a gap, so that a long text can go straight to the result. `gap` is not 0. */
void splice_leave_gap(struct splice *splice, int gap);

/* This is splice_apply() for a splice with gaps. `fill` appends the text of one. */
void splice_fill(const struct splice *splice, struct str text, void (*fill)(void *arg, int gap, struct buf *out),
                 void *arg, struct buf *out);

void splice_apply(const struct splice *splice, struct str text, struct buf *out);

/* The result as at most `most` (1 or more) runs of bytes, which borrow from `text` and from the splice. */
size_t splice_parts(struct splice *splice, struct str text, struct str *parts, size_t most);
