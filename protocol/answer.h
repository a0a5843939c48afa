/* The end of a sample's output, in the form in which the prompt of an agent's next turn will hold it. */
#pragma once

#include "protocol/reply.h"

#define ANSWER_KEPT_BYTES 38

/* All zeros is an empty one. */
struct answer {
    char bytes[ANSWER_KEPT_BYTES];
    uint8_t length;
    bool is_call_id; /* It is the id of a tool call, which nothing that follows can better. */
};

/* Adds a whole reply, or the next frame of a stream. The answer is in ids if the prompt was. */
void answer_add(struct answer *answer, const struct reply *reply, bool as_ids);

/* The text borrows from the answer. */
struct str answer_text(const struct answer *answer, bool as_ids);
