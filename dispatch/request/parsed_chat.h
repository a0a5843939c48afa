/* Has vLLM check a chat that is cut, and parse the reasoning and tool calls out of its joined tokens. */
#pragma once

#include "dispatch/request/call.h"

/* These two are stages of piece_end(). */
bool parsed_chat_render(struct call *call);
bool parsed_chat_derender(struct call *call);
