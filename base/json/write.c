#include "base/json/write.h"

#include <math.h>

static bool is_plain(char c)
{
    return (signed char)c >= 0x20 && c != '"' && c != '\\';
}

void json_quote(struct buf *out, struct str text)
{
    buf_add_char(out, '"');
    while (text.len) {
        size_t used = 0;
        while (used < text.len && is_plain(text.ptr[used]))
            used++;
        unsigned char first = (unsigned char)text.ptr[0];
        if (used || (first >= 0x80 && (used = utf8_length(text))))
            buf_add(out, text.ptr, used);
        else if (first == '"' || first == '\\')
            buf_printf(out, "\\%c", first);
        else
            buf_printf(out, "\\u%04x", first < 0x20 ? first : 0xfffd);
        text = str_slice(text, MAX(used, 1), text.len);
    }
    buf_add_char(out, '"');
}

void json_key(struct buf *out, const char *key)
{
    /* No value ends in one of these, so each of them means that no value is waiting for a comma. */
    char last = out->len ? out->ptr[out->len - 1] : '\n';
    if (last != '{' && last != '[' && last != ':' && last != ',' && last != '\n' && last != ' ')
        buf_add_char(out, ',');
    if (key) {
        json_quote(out, str_from(key));
        buf_add_char(out, ':');
    }
}

void json_open_object(struct buf *out, const char *key)
{
    json_put_raw(out, key, STR("{"));
}

void json_open_array(struct buf *out, const char *key)
{
    json_put_raw(out, key, STR("["));
}

void json_put_text(struct buf *out, const char *key, const char *text)
{
    json_put_str(out, key, str_from(text));
}

void json_put_str(struct buf *out, const char *key, struct str text)
{
    json_key(out, key);
    if (text.ptr)
        json_quote(out, text);
    else
        buf_add_text(out, "null");
}

void json_put_number(struct buf *out, const char *key, double number)
{
    json_key(out, key);
    if (isfinite(number))
        buf_add_decimal(out, number);
    else
        buf_add_text(out, "null");
}

void json_put_int(struct buf *out, const char *key, int64_t number)
{
    json_key(out, key);
    buf_add_i64(out, number);
}

void json_put_bool(struct buf *out, const char *key, bool value)
{
    json_put_raw(out, key, value ? STR("true") : STR("false"));
}

void json_put_raw(struct buf *out, const char *key, struct str json)
{
    json_key(out, key);
    buf_add_str(out, json);
}
