/* The JSON scanner's inner loops, 64 bytes at a time: with AVX2 where the CPU has it, and otherwise in plain C. */
#pragma once

#include "base/str.h"

/* Inside an array that is passed over unchecked. It begins just after the bracket, with a depth of 1. */
struct json_skim {
    size_t depth;  /* This is 0 once its end has been passed. */
    size_t commas; /* These are the ones between its own elements. */
    bool in_string, escaped;
};

/* Goes on from `at`, and returns where it stopped: after the closing bracket, or at the end of the text. */
size_t json_skim(struct json_skim *skim, struct str text, size_t at);

/*
 * Passes over whole numbers with no sign, each followed by a comma and at most one space, and counts them. It may stop
 * after any of them, or at once.
 */
size_t json_skip_ids(struct str text, size_t at, size_t *count);

/* Inside a string: the first quote, backslash, control character or byte beyond ASCII, or the end of the text. */
size_t json_skip_plain(struct str text, size_t at);

struct json_squeezed {
    size_t length, commas;
};

/* Copies a list of numbers without its spaces. `out` has room for all of `text`. */
struct json_squeezed json_squeeze(struct str text, char *out);

/* For tests and benchmarks. Returns whether vectors are in use. */
bool json_use_vectors(bool wanted);
