/*
 * A place is a point between two tokens. Places are sorted into classes by the last token before them, then by the last
 * two, and so on. One that is alone in its class drops out, so the work follows the lengths of the matches.
 */
#include "trace/drafter.h"

#include <stdlib.h>
#include <string.h>

#define GOLDEN_RATIO UINT64_C(0x9e3779b97f4a7c15)

struct place {
    uint32_t at;
    uint32_t kin; /* This names its class. */
    bool repeats;
};

/* The latest place so far that is of this class, and has this token before its match. */
struct slot {
    uint32_t kin, token;
    uint32_t after_index; /* This is 1 more than the place's index, so that 0 is an empty slot. */
};

static unsigned table_bits(size_t places)
{
    return 65 - (unsigned)__builtin_clzll(places);
}

/* Lengthens each match to `length` where it can, and returns how many places are still in a class with others. */
static size_t refine(const uint32_t *tokens, uint32_t length, struct place *places, size_t count, struct slot *table,
                     uint32_t *sources)
{
    unsigned bits = table_bits(count);
    size_t mask = ((size_t)1 << bits) - 1, kept = 0;
    memset(table, 0, (mask + 1) * sizeof *table);
    for (size_t i = 0; i < count; i++) {
        struct place *place = &places[i];
        place->repeats = false;
        if (place->at < length)
            continue;
        uint32_t token = tokens[place->at - length];
        size_t index = ((uint64_t)place->kin << 32 | token) * GOLDEN_RATIO >> (64 - bits);
        while (table[index].after_index && (table[index].kin != place->kin || table[index].token != token))
            index = (index + 1) & mask;
        struct place *earlier = table[index].after_index ? &places[table[index].after_index - 1] : NULL;
        table[index] = (struct slot){place->kin, token, (uint32_t)i + 1};
        place->kin = earlier ? earlier->kin : place->at;
        if (earlier) {
            sources[place->at] = earlier->at;
            place->repeats = earlier->repeats = true;
        }
    }
    for (size_t i = 0; i < count; i++)
        if (places[i].repeats)
            places[kept++] = places[i];
    return kept;
}

/* For each place, returns the place at which its draft begins, or 0 if it has no match. */
static uint32_t *find_sources(const uint32_t *tokens, uint32_t count)
{
    uint32_t *sources = mem_zalloc(count * sizeof *sources);
    struct place *places = mem_resize(NULL, count * sizeof *places);
    struct slot *table = mem_resize(NULL, sizeof *table << table_bits(count));
    size_t left = count;
    for (uint32_t at = 0; at < count; at++)
        places[at] = (struct place){.at = at};
    for (uint32_t length = 1; left && length <= DRAFTER_MATCH_TOKENS; length++)
        left = refine(tokens, length, places, left, table, sources);
    free(places);
    free(table);
    return sources;
}

/* A shallower draft is the beginning of a deeper one, so this one figure serves every depth. */
static uint8_t accepted_at(const uint32_t *tokens, uint32_t count, uint32_t at, uint32_t source)
{
    uint8_t accepted = 0;
    while (at && accepted < DRAFT_DEPTHS && at + accepted < count &&
           tokens[at + accepted] == tokens[source && source + accepted < at ? source + accepted : at - 1])
        accepted++;
    return accepted;
}

struct draft_tally drafter_replay(const uint32_t *tokens, uint32_t prompt_tokens, uint32_t count)
{
    struct draft_tally tally = {.samples = 1, .tokens = count - prompt_tokens};
    uint32_t *sources = find_sources(tokens, count), next[DRAFT_DEPTHS];
    for (uint32_t i = 0; i < DRAFT_DEPTHS; i++) { /* The prefill makes the first token, with no draft. */
        tally.steps[i] = 1;
        next[i] = prompt_tokens + 1;
    }
    for (uint32_t at = prompt_tokens + 1; at < count; at++) {
        uint32_t accepted = accepted_at(tokens, count, at, sources[at]);
        for (uint32_t i = 0; i < DRAFT_DEPTHS; i++) {
            bool steps_here = next[i] == at;
            tally.steps[i] += steps_here;
            next[i] += steps_here ? 1 + MIN(accepted, i + 1) : 0;
        }
    }
    free(sources);
    return tally;
}

void draft_tally_add(struct draft_tally *into, const struct draft_tally *from)
{
    into->samples += from->samples;
    into->tokens += from->tokens;
    for (size_t i = 0; i < DRAFT_DEPTHS; i++)
        into->steps[i] += from->steps[i];
}
