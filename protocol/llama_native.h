/* llama-server gives complete ids only on its own /completion. This turns that reply into what /v1/completions gives.
 */
#pragma once

#include "base/buf.h"

#define LLAMA_NATIVE_PATH "/completion"

struct llama_reply {
    struct str tokens, content, probabilities, model, timings;
    uint32_t token_count, prompt_tokens;
    bool hit_limit, ends_inside_character;
};

/* False if it is not such a reply. The result borrows from `text`. */
bool llama_reply_read(struct str text, struct llama_reply *reply);

/* A whole reply has the tokens and the ending. A stream has a frame for each. Ids are added, as `token_ids`. */
enum llama_part { LLAMA_TOKENS = 1, LLAMA_ENDING = 2 };

void llama_reply_write(const struct llama_reply *reply, unsigned parts, const char *id, const char *build,
                       int64_t created, struct buf *out);
