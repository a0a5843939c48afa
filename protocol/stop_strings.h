/* A request's stop strings, matched as the engines match them. `stops` is the field's JSON: a string, or a list. */
#pragma once

#include "base/json/json.h"

#define LONGEST_STOP_BYTES 256

/* Which string an engine reports, if one token completes several. */
enum stop_order { STOP_THAT_ENDS_FIRST, STOP_LISTED_FIRST };

struct stop_match {
    struct str stop; /* This is its JSON, and absent if nothing matches. */
    size_t start, end;
};

/* Returns the strings, for json_next(). It is empty if there are none. */
struct str stop_strings_of(struct str stops);

/* Whether the functions below can stand in for the engine with these strings. */
bool stop_strings_are_plain(struct str stops);

/* The length of the longest, in bytes of JSON. */
size_t stop_strings_longest(struct str stops);

/* Finds a string that ends beyond the first `checked` bytes of the text. */
struct stop_match stop_strings_find(struct str stops, struct str text, size_t checked, enum stop_order order);

/* Whether the text ends with the beginning of a string. */
bool stop_strings_have_begun(struct str stops, struct str text);
