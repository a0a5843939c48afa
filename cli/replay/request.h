/* One request of a replay: a completion that can only end at the recorded length. */
#pragma once

#include "base/buf.h"
#include "cli/replay/tokens.h"

struct replay_work {
    struct input input;
    struct map recordings;
    uint64_t salt;    /* This is 0 for none. */
    struct str model; /* This is JSON. */
};

/* The output that the request must give, or NULL if the user has supplied none. */
const id_vec *replay_forced_tokens(const struct replay_work *work, const struct turn *turn);
uint32_t replay_length(const struct replay_work *work, const struct turn *turn);

/* `context` holds the ids of the conversation so far, and becomes this turn's prompt. */
void replay_make_prompt(const struct replay_work *work, const struct turn *turn, id_vec *context);
void replay_write_body(const struct replay_work *work, const struct turn *turn, const id_vec *prompt, struct buf *out);

/* Whether the recorded predictions of these turns may be sent again. */
bool replay_may_hint(const struct turn *turns, size_t count);
void replay_write_hints(const struct replay_work *work, const struct turn *turn, bool with_prediction, struct buf *out);
