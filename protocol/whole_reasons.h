/* Why a sample runs whole, in the words of its trace record, and what its user can change to have it cut. */
#pragma once

#include "base/str.h"

#define WHOLE_FIELD "field " /* The field's name follows. */
#define WHOLE_CUTTING_OFF "cutting is off"
#define WHOLE_SPLITTING_OFF "splitting is off"
#define WHOLE_MIXED_KINDS "the engines are unknown, or of different kinds"
#define WHOLE_OTHER_ROUTE "its route is passed whole"
#define WHOLE_DEFAULT_LIMIT "no max_tokens, and the engine's default is unknown"

#define WHOLE_SEED_RUNNER "a seed, and vLLM is not known to use its V2 model runner"
#define WHOLE_SEED_RELEASE "a seed, and the engine's release is not known to draw by position"
#define WHOLE_SEED_SPECULATION "a seed, and the engine speculates"
#define WHOLE_SEED_MIXED "a seed, and the engines' releases differ"

#define WHOLE_STOPS_RELEASE "stop strings, and the engine's release is not known to match them as tailgate does"
#define WHOLE_STOPS_NO_TEXT "stop strings, and vLLM has no derender routes"
#define WHOLE_STOPS_STREAMED "stop strings in a stream"
#define WHOLE_STOPS_ODD "a stop string that is empty or very long, begins with a space, or holds U+FFFD"

#define WHOLE_TEXT "the prompt is not token ids"

#define WHOLE_CHAT "chat"
#define WHOLE_CHAT_STREAMED "a streamed chat"
#define WHOLE_CHAT_MEDIA "a chat with more than text"
#define WHOLE_CHAT_RELEASE "a chat, and the engine's release is not known to continue one"
#define WHOLE_CHAT_NO_ROUTES "a chat, and vLLM has no render and derender routes"
#define WHOLE_CHAT_OLD_PARSER "a chat, and this release of vLLM derenders otherwise than it parses"
#define WHOLE_CHAT_MODEL "a chat, and the engine has its own way of writing this model's chats"
#define WHOLE_CHAT_STATE "a chat, and the engine adds a grammar, a budget or stop strings to it"
#define WHOLE_CHAT_SPECIALS "a chat, and vLLM's parser would be shown special tokens after a cut"
#define WHOLE_CHAT_MIXED "a chat, and only some of the engines have a parser"
#define WHOLE_CHAT_SGLANG_PARSER "a chat with tools, or to an SGLang that has a parser"
#define WHOLE_CHAT_PENALTY "a chat, and SGLang may add the model's repetition penalty"
#define WHOLE_CHAT_TOOLS "a chat with tools, which vLLM holds to a grammar or has no parser for"

/* What to change, as one phrase. NULL if there is nothing to suggest. */
const char *whole_reason_remedy(struct str reason);
