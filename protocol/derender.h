/* The bodies of vLLM's render and derender routes, which turn a chat into token ids, and token ids into a reply. */
#pragma once

#include "protocol/body.h"
#include "protocol/reply.h"

#define RENDER_CHAT_PATH "/v1/chat/completions/render"
#define DERENDER_CHAT_PATH "/v1/chat/completions/derender"
#define DERENDER_TEXT_PATH "/v1/completions/derender"

/* Whether the engine has added to a chat something that a new call would reset. `stops` are the chat's own. */
bool rendered_keeps_state(struct str rendered, struct str stops);

/* Derendering shows special tokens to a parser, so it gives the chat's own reply only if this is true. */
bool rendered_shows_specials(struct str rendered);

/* Asks for the message of a chat whose last call is `last`. Both lists of ids are the insides of JSON arrays. */
void derender_chat_write(const struct body *chat, struct str prompt_ids, struct str output_ids,
                         const struct reply *last, struct buf *out);

/* Writes `last` again, with the message, finish reason and reasoning tokens of `derendered`. False if it has none. */
bool derender_chat_apply(const struct reply *derendered, const struct reply *last, struct buf *out);

/* Asks for the text of each list of ids. None may be empty. */
void derender_text_write(const struct str *lists, size_t count, bool skip_special, struct buf *out);
