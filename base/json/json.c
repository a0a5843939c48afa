#include "base/json/json.h"

#include <math.h>

struct str json_parse(struct str text, struct error *error)
{
    struct json_scanner scanner;
    json_scan_start(&scanner, NULL, NULL, NULL);
    if (json_scan(&scanner, text, true))
        return str_trim(text);
    if (error)
        json_explain(&scanner, error);
    return STR_NONE;
}

void json_explain(const struct json_scanner *scanner, struct error *error)
{
    error_set(error, "invalid JSON at byte offset %zu: %s", scanner->at, scanner->problem);
}

struct str json_key_at(struct str text, struct json_span span)
{
    const char *close = memrchr(text.ptr, '"', span.start), *open = close;
    do /* A quote inside the key follows a backslash, and its opening quote never does. */
        open = memrchr(text.ptr, '"', (size_t)(open - text.ptr));
    while (open[-1] == '\\');
    return (struct str){open, (size_t)(close - open) + 1};
}

enum json_type json_type_of(struct str value)
{
    if (value.len == 1 && strchr("\"[{", value.ptr[0])) /* A piece of a skimmed array may be anything. */
        return JSON_ABSENT;
    switch (value.len ? value.ptr[0] : 0) {
    case 0:
        return JSON_ABSENT;
    case 'n':
        return JSON_NULL;
    case 't':
    case 'f':
        return JSON_BOOL;
    case '"':
        return JSON_STRING;
    case '[':
        return JSON_ARRAY;
    case '{':
        return JSON_OBJECT;
    default:
        return JSON_NUMBER;
    }
}

/* Takes the text before the next `separator` that is outside every string and container. */
static struct str take_until(struct str *rest, char separator)
{
    size_t at = 0;
    while (at < rest->len && rest->ptr[at] != separator) {
        char c = rest->ptr[at++];
        if (c == '[' || c == '{') {
            at = json_skim(&(struct json_skim){.depth = 1}, *rest, at);
        } else if (c == '"') {
            while (at < rest->len && rest->ptr[at] != '"')
                at += rest->ptr[at] == '\\' ? 2 : 1;
            at = MIN(at + 1, rest->len);
        }
    }
    struct str taken = str_trim(str_slice(*rest, 0, at));
    *rest = str_slice(*rest, MIN(at + 1, rest->len), rest->len);
    return taken;
}

static struct str inside(struct str container)
{
    return str_trim(str_slice(container, 1, container.len - 1));
}

bool json_next(struct str *rest, struct str *key, struct str *value)
{
    if (!rest->len)
        return false;
    if (key)
        *key = take_until(rest, ':');
    *value = take_until(rest, ',');
    return true;
}

struct str json_elements(struct str array)
{
    return json_type_of(array) == JSON_ARRAY ? inside(array) : STR_NONE;
}

struct str json_members(struct str object)
{
    return json_type_of(object) == JSON_OBJECT ? inside(object) : STR_NONE;
}

struct str json_get(struct str object, const char *key)
{
    struct str found = STR_NONE;
    for (struct str rest = json_members(object), name, value; json_next(&rest, &name, &value);)
        if (json_string_is(name, key))
            found = value;
    return found;
}

struct str json_first(struct str array)
{
    struct str rest = json_elements(array), first = STR_NONE;
    json_next(&rest, NULL, &first);
    return first;
}

struct str json_last(struct str array)
{
    struct str last = STR_NONE;
    for (struct str rest = json_elements(array); json_next(&rest, NULL, &last);)
        continue;
    return last;
}

bool json_to_i64(struct str value, int64_t *number)
{
    uint64_t plain;
    if (str_to_u64(value, &plain) && plain <= INT64_MAX) {
        *number = (int64_t)plain;
        return true;
    }
    double real = json_number_or(value, NAN);
    if (!(fabs(real) < 9e15) || real != floor(real))
        return false;
    *number = (int64_t)real;
    return true;
}

uint32_t json_count_or(struct str value, uint32_t otherwise)
{
    int64_t number;
    return json_to_i64(value, &number) && number >= 0 && number <= UINT32_MAX ? (uint32_t)number : otherwise;
}

double json_number_or(struct str value, double otherwise)
{
    double number;
    return json_type_of(value) == JSON_NUMBER && str_to_double(value, &number) ? number : otherwise;
}

static bool string_equals(struct str value, struct str text)
{
    if (json_type_of(value) != JSON_STRING)
        return false;
    if (!memchr(value.ptr, '\\', value.len))
        return str_equal(json_unquoted(value), text);
    struct buf decoded = {0};
    bool same = json_decode(value, &decoded) && str_equal(buf_str(&decoded), text);
    buf_free(&decoded);
    return same;
}

bool json_string_is(struct str value, const char *text)
{
    return string_equals(value, str_from(text));
}

bool json_array_has(struct str array, struct str text)
{
    double number = json_number_or(text, NAN);
    for (struct str rest = json_elements(array), element; json_next(&rest, NULL, &element);)
        if (string_equals(element, text) || json_number_or(element, NAN) == number)
            return true;
    return false;
}

bool json_check_fields(struct str object, const char *const *names, struct error *error)
{
    for (struct str rest = json_members(object), key, value; json_next(&rest, &key, &value);) {
        const char *const *name = names;
        while (*name && !json_string_is(key, *name))
            name++;
        if (*name)
            continue;
        struct buf known = {0};
        for (name = names; *name; name++)
            buf_add_listed(&known, *name);
        error_set(error, "unknown field %.*s; the fields are %s", STR_ARG(key), buf_text(&known));
        buf_free(&known);
        return false;
    }
    return true;
}

static uint32_t hex4(const char *digits)
{
    uint32_t value = 0;
    for (int i = 0; i < 4; i++)
        value = value << 4 | ((uint32_t)hex_value(digits[i]) & 15);
    return value;
}

static void add_utf8(struct buf *out, uint32_t code)
{
    static const unsigned lead[] = {0x00, 0xc0, 0xe0, 0xf0};
    int extra = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    buf_add_char(out, (char)(lead[extra] | code >> (6 * extra)));
    while (extra--)
        buf_add_char(out, (char)(0x80 | (code >> (6 * extra) & 0x3f)));
}

/* Decodes the escape at the front of `rest` and returns its length. */
static size_t decode_escape(struct str rest, struct buf *out)
{
    static const char letters[] = "bfnrt", meanings[] = "\b\f\n\r\t";
    if (rest.len < 2 || (rest.ptr[1] == 'u' && rest.len < 6))
        return rest.len;
    if (rest.ptr[1] != 'u') {
        const char *letter = strchr(letters, rest.ptr[1]);
        buf_add_char(out, letter ? meanings[letter - letters] : rest.ptr[1]);
        return 2;
    }
    uint32_t code = hex4(rest.ptr + 2);
    uint32_t low = rest.len >= 12 && rest.ptr[6] == '\\' && rest.ptr[7] == 'u' ? hex4(rest.ptr + 8) : 0;
    if (code >> 10 == 0xd800 >> 10 && low >> 10 == 0xdc00 >> 10) {
        add_utf8(out, 0x10000 + ((code & 0x3ff) << 10 | (low & 0x3ff)));
        return 12;
    }
    add_utf8(out, code >> 11 == 0xd800 >> 11 ? 0xfffd : code);
    return 6;
}

bool json_decode(struct str value, struct buf *out)
{
    struct str rest = json_unquoted(value);
    if (!rest.ptr)
        return false;
    for (const char *escape; (escape = memchr(rest.ptr, '\\', rest.len));) {
        size_t plain = (size_t)(escape - rest.ptr);
        buf_add(out, rest.ptr, plain);
        rest = str_slice(rest, plain + decode_escape(str_slice(rest, plain, rest.len), out), rest.len);
    }
    buf_add_str(out, rest);
    return true;
}

char *json_string_dup(struct str value)
{
    struct buf decoded = {0};
    if (json_decode(value, &decoded) && strlen(buf_text(&decoded)) == decoded.len)
        return decoded.ptr;
    buf_free(&decoded);
    return NULL;
}
