/*
 * Reads values out of JSON text that the scanner has accepted. A value is the `struct str` of its own text, and an
 * absent or wrongly typed value reads as absent, so lookups can be chained. Inside an array that was only skimmed, text
 * that is not JSON gives meaningless values, and no read out of bounds.
 */
#pragma once

#include "base/buf.h"
#include "base/json/scan.h"

/* Checks a whole document and returns its value. If it is bad, returns absent and fills `error` (may be NULL). */
struct str json_parse(struct str text, struct error *error);

/* Says what a failed scanner found, with the byte offset. */
void json_explain(const struct json_scanner *scanner, struct error *error);

static inline struct str json_at(struct str text, struct json_span span)
{
    return span.end ? str_slice(text, span.start, span.end) : STR_NONE;
}

/* The quoted key of the member whose value lies at `span`. */
struct str json_key_at(struct str text, struct json_span span);

enum json_type json_type_of(struct str value);

/* Whether the value is neither absent nor null. */
static inline bool json_given(struct str value)
{
    return json_type_of(value) > JSON_NULL;
}

/* The last member called `key`. */
struct str json_get(struct str object, const char *key);

/* Walk a container: `for (struct str rest = json_elements(array), item; json_next(&rest, NULL, &item);)`. */
struct str json_elements(struct str array);
struct str json_members(struct str object);

/* Pass `key` for an object, and NULL for an array. */
bool json_next(struct str *rest, struct str *key, struct str *value);
struct str json_first(struct str array);
struct str json_last(struct str array);

/* Also takes a whole number spelled as 16.0. */
bool json_to_i64(struct str value, int64_t *number);

/* A whole number from 0 to UINT32_MAX, or `otherwise`. */
uint32_t json_count_or(struct str value, uint32_t otherwise);
double json_number_or(struct str value, double otherwise);

static inline bool json_is_true(struct str value)
{
    return str_is(value, "true");
}

/* Returns what lies between a string's quotes, still escaped. */
static inline struct str json_unquoted(struct str value)
{
    return json_type_of(value) == JSON_STRING ? str_slice(value, 1, value.len - 1) : STR_NONE;
}

bool json_string_is(struct str value, const char *text);

/* Whether an element of `array` is the string whose characters are `text`, or the number that `text` spells. */
bool json_array_has(struct str array, struct str text);

/* Fails for a member of `object` that is not among `names`, which end with NULL. The error lists the names. */
bool json_check_fields(struct str object, const char *const *names, struct error *error);

/* Appends the string's characters as UTF-8; a lone surrogate becomes U+FFFD. False if it is no string. */
bool json_decode(struct str value, struct buf *out);

/* The decoded string, for free(). NULL if it is no string or holds U+0000. */
char *json_string_dup(struct str value);
