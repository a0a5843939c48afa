/* Finds the group whose first-turn prompt a longer prompt begins with. All zeros is an empty index. */
#pragma once

#include "base/map.h"
#include "scheduler/job.h"

struct conversations {
    struct map by_blocks; /* the hash of whole blocks -> which lengths of tail follow them */
    struct map by_prompt; /* the hash of a prompt -> its group */
};

void conversations_free(struct conversations *index);

/* Fills in the prompt's mark, and returns the group that it continues, or NULL. */
struct group *conversations_find(const struct conversations *index, struct str prompt, struct prompt_mark *mark);

/* Call once a first turn has finished. A group replaces an older one with the same prompt. */
void conversations_add(struct conversations *index, struct group *group);
void conversations_remove(struct conversations *index, struct group *group);
