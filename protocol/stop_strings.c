#include "protocol/stop_strings.h"

#define MOST_STOPS 64
#define REPLACEMENT "\xef\xbf\xbd" /* U+FFFD */

struct str stop_strings_of(struct str stops)
{
    return json_type_of(stops) == JSON_ARRAY ? json_elements(stops) : json_given(stops) ? stops : STR_NONE;
}

/* SentencePiece drops the space at the start of a call's text, and a broken character reads as U+FFFD. */
bool stop_strings_are_plain(struct str stops)
{
    struct buf text = {0};
    bool plain = true;
    size_t count = 0;
    for (struct str rest = stop_strings_of(stops), stop; plain && json_next(&rest, NULL, &stop); text.len = 0)
        plain = ++count <= MOST_STOPS && stop.len <= LONGEST_STOP_BYTES && json_decode(stop, &text) && text.len &&
                text.ptr[0] != ' ' && !memmem(text.ptr, text.len, REPLACEMENT, strlen(REPLACEMENT));
    buf_free(&text);
    return plain;
}

size_t stop_strings_longest(struct str stops)
{
    size_t longest = 0;
    for (struct str rest = stop_strings_of(stops), stop; json_next(&rest, NULL, &stop);)
        longest = MAX(longest, json_unquoted(stop).len);
    return longest;
}

struct stop_match stop_strings_find(struct str stops, struct str text, size_t checked, enum stop_order order)
{
    struct stop_match best = {0};
    struct buf wanted = {0};
    for (struct str rest = stop_strings_of(stops), stop; json_next(&rest, NULL, &stop); wanted.len = 0) {
        if (!json_decode(stop, &wanted) || !wanted.len || checked >= text.len)
            continue;
        size_t from = checked - MIN(checked, wanted.len - 1);
        const char *found = memmem(text.ptr + from, text.len - from, wanted.ptr, wanted.len);
        size_t start = found ? (size_t)(found - text.ptr) : 0;
        if (found && (!best.stop.ptr || (order == STOP_THAT_ENDS_FIRST && start + wanted.len < best.end)))
            best = (struct stop_match){stop, start, start + wanted.len};
    }
    buf_free(&wanted);
    return best;
}

bool stop_strings_have_begun(struct str stops, struct str text)
{
    struct buf wanted = {0};
    bool begun = false;
    for (struct str rest = stop_strings_of(stops), stop; !begun && json_next(&rest, NULL, &stop); wanted.len = 0) {
        json_decode(stop, &wanted);
        for (size_t length = 1; !begun && length < wanted.len && length <= text.len; length++)
            begun = memcmp(text.ptr + text.len - length, wanted.ptr, length) == 0;
    }
    buf_free(&wanted);
    return begun;
}
