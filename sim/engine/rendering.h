/* A simulated engine's routes between text and token ids, and its parser of chats. */
#pragma once

#include "sim/engine/admin.h"

/* These are the routes of each dialect. */
extern const struct sim_route sim_vllm_rendering_routes[], sim_sglang_rendering_routes[];

/*
 * Writes the member `message` of a chat's choice as the parser has it, and returns the choice's finish reason. The
 * reasoning ends at the first wide character. If the chat offers tools and the sample has ended, the rest is a call.
 */
const char *sim_put_parsed_message(struct buf *out, struct str chat, struct str text, enum finish finish);

uint32_t sim_reasoning_tokens(const uint32_t *tokens, size_t count);
