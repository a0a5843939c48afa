/* Lengths seen for each prompt in earlier waves. Bounded: the prompt that was updated longest ago is forgotten. */
#pragma once

#include "base/list.h"
#include "base/map.h"
#include "predictors/lengths.h"

struct history_entry {
    struct link link;
    uint64_t prompt_hash;
    uint64_t stamp; /* orders the updates, also across restarts */
    struct lengths lengths;
};

struct history {
    uint32_t capacity;
    double decay; /* the weight that old samples keep each time that a prompt comes again */

    /* Told of every update, and of every entry that is forgotten, so that a store can follow. May be NULL. */
    void (*changed)(void *arg, const struct history_entry *entry, bool forgotten);
    void *arg;

    /* If this is set, the entries are kept there, apart from any others by the salt, and no other member is used. */
    struct history *host;
    uint64_t salt;

    struct map by_prompt;
    struct list by_age; /* oldest first */
    uint64_t stamp;
};

void history_free(struct history *history);

/* NULL for an unseen prompt. */
const struct lengths *history_find(const struct history *history, uint64_t prompt_hash);

/* `again` says that these samples continue a visit that was already added, so nothing decays. */
void history_add(struct history *history, uint64_t prompt_hash, const struct lengths *samples, bool again);

/* Puts back stored entries, in any order; sorts them in place. What was added since start-up wins. */
void history_restore(struct history *history, struct history_entry *stored, size_t count);
