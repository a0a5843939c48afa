/* What only some engines can continue after a cut. A kind's `why_not_resumed` says whether one of its engines can. */
#pragma once

enum resumption {
    RESUME_CHAT,
    RESUME_TOOLS,
    RESUME_SKIPPED_SPECIALS, /* It is a chat without tools, whose text is to have no special tokens. */
    RESUME_DEFAULT_PENALTY,  /* It is a chat that leaves its repetition penalty to the engine. */
    RESUME_TEXT,
    RESUME_SEED,
    RESUME_STOPS,
    RESUME_STOPS_IN_IDS, /* It has stop strings, and its reply has no text. */
    RESUMPTIONS,
};
