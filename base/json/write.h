/*
 * Writes JSON of our own onto the end of a buffer. Commas look after themselves: each call sees what came before.
 * `key` is NULL for an array's element or a whole document.
 */
#pragma once

#include "base/buf.h"

/* Writes a quoted string. Broken UTF-8 becomes U+FFFD. */
void json_quote(struct buf *out, struct str text);

/* Starts a value: the comma and the key, where they are due. */
void json_key(struct buf *out, const char *key);

void json_open_object(struct buf *out, const char *key);
void json_open_array(struct buf *out, const char *key);

static inline void json_close_object(struct buf *out)
{
    buf_add_char(out, '}');
}

static inline void json_close_array(struct buf *out)
{
    buf_add_char(out, ']');
}

/* NULL and absent text, and numbers that are not finite, are written as null. */
void json_put_text(struct buf *out, const char *key, const char *text);
void json_put_str(struct buf *out, const char *key, struct str text);
void json_put_number(struct buf *out, const char *key, double number);
void json_put_int(struct buf *out, const char *key, int64_t number);
void json_put_bool(struct buf *out, const char *key, bool value);

/* `json` is a value that is already JSON. */
void json_put_raw(struct buf *out, const char *key, struct str json);
