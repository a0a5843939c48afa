/* The ways in which kinds of engine read the same generation request differently, as far as cutting and splitting care.
 */
#pragma once

#include "protocol/body.h"

struct dialect {
    uint32_t default_max_tokens[LANE_COUNT]; /* By route, for a body that omits its limit; 0 if it is not fixed. */
    enum body_field experts_start_field;     /* It names the first position whose routed experts are returned. */
    bool seeds_by_index;                     /* Choice i of a seeded request uses the seed plus i. */
    bool penalises_output;                   /* Its repetition penalty does not look at the prompt. */
    bool negative_limit_is_none;             /* Others refuse a negative limit. */
    bool hides_default_limit;                /* There is no way to learn its limit for a body that sets none. */
    bool ids_in_nvext;                       /* It returns token ids only if the member `nvext` asks for them. */
    bool hides_partial_characters;           /* It leaves an unfinished character out, where others write U+FFFD. */
    bool nulls_absent_fields;                /* A reply has null for a field that was not asked for. */
};
