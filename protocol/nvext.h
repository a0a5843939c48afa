/* The member `nvext`, which Dynamo's frontend adds to the OpenAI bodies and replies. */
#pragma once

#include "base/json/splice.h"
#include "protocol/body.h"
#include "protocol/reply.h"

/* Whether the body asks for the ids of the output's tokens. */
bool nvext_asks_for_ids(const struct body *body);

/* Whether it asks for nothing that has to be put together from several calls, the output's ids aside. */
bool nvext_is_plain(const struct body *body);

/* Makes the reply say which worker made it. */
void nvext_ask_for_worker(const struct body *body, struct splice *splice);

enum maker { MAKER_UNNAMED, MAKER_PINNED, MAKER_OTHER };

/* Says whether the pinned worker both read the prompt and made this reply or frame. */
enum maker nvext_maker(const struct reply *reply, uint64_t pinned_id);
