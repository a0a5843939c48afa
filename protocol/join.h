/*
 * Makes the calls of one generation read as a single call. Each message that goes on to the client is the engine's own,
 * with a few spans changed. What earlier calls gave is kept as text, and is copied once into each message that has to
 * repeat it, so the cost is linear in what the client receives.
 *
 * For each call: set `style`; joiner_frame() for each frame of a stream up to the one that finishes;
 * joiner_close() for that frame, or for a whole reply; joiner_trailer() for each frame after it; joiner_end_call().
 * A call that is lost goes to joiner_break() instead, at any point before joiner_close().
 */
#pragma once

#include "base/json/splice.h"
#include "protocol/experts.h"
#include "protocol/reply.h"
#include "protocol/text_join.h"
#include "protocol/unknown_fields.h"

struct join_style {
    bool cumulative;      /* Each message repeats all of its call's output, as a whole reply does. */
    bool strip_ids;       /* The client did not ask for ids. */
    bool keep_prompt_ids; /* It did ask for those of the prompt. */
    bool prompt_is_text;  /* The first call's reply gives the prompt's ids and their count. */
    bool joins_content;   /* It is a chat with no parser, whose content is its text. */
    bool is_parsed;       /* It is a chat whose every message covers all the tokens so far. */
    bool hides_partial_characters;
    bool offsets_by_text;  /* A frame's text offsets begin at the length of the text before it. */
    bool nulls_absent;     /* A field that was not asked for is null, and not left out. */
    uint32_t experts_from; /* The client's own request makes the experts begin at this position. */
};

struct joiner {
    struct join_style style;
    uint32_t prompt_tokens;
    bool prompt_counted; /* A reply has given the ids of a prompt of text. Until then, its count is an estimate. */
    bool trims_text;     /* A stop string ends the text, which is to have only `text_bytes`. */
    size_t text_bytes;
    uint32_t held_tokens, made_tokens; /* Earlier calls made the first, and this call the second. */
    bool heard;                        /* Some message has been kept. */
    bool continuing;                   /* A message of an earlier call has been kept. */
    bool has_text;
    uint32_t ignored_stop;  /* An earlier call first ran over an end token at this position; 0 if none did. */
    bool has_cache_figures; /* The first call that made a token has said how much of the prompt was cached. */
    struct buf ids;         /* It holds the ids so far, as the inside of a JSON array. */
    struct text_join text_join;
    struct experts experts;
    bool call_gave_experts;
    bool experts_skipped;    /* An earlier call made tokens, and gave no experts for them. */
    uint32_t surplus_tokens; /* So many of this call's tokens are drawn again. */
    unknown_fields unknown;
    char *unjoined; /* It names a field that grows with the tokens and could not be joined, or is NULL. */

    struct buf kept[REPLY_FIELDS];
    double earlier[REPLY_FIELDS], latest[REPLY_FIELDS]; /* These figures add up over calls. */
    struct buf latest_spans, latest_frame;
    struct splice splice;
};

/* The buffers that grow with the tokens. A frame that is not cumulative reads none before JOINER_KEPT. */
enum {
    JOINER_IDS,
    JOINER_TEXT,
    JOINER_WITHHELD,
    JOINER_EXPERTS,
    JOINER_FRAME,
    JOINER_KEPT,
    JOINER_BUFFERS = JOINER_KEPT + REPLY_FIELDS
};

static inline struct buf *joiner_buffer(struct joiner *j, size_t index)
{
    struct buf *const own[JOINER_KEPT] = {&j->ids, &j->text_join.text, &j->text_join.withheld, &j->experts.rows,
                                          &j->latest_frame};
    return index < JOINER_KEPT ? own[index] : &j->kept[index - JOINER_KEPT];
}

struct joiner *joiner_new(uint32_t prompt_tokens);
void joiner_free(struct joiner *joiner);

/*
 * Writes `last` again without its final `count` tokens, which the next call will draw again. The result is what goes to
 * joiner_close(). The message must hold that many.
 */
void joiner_drop_tokens(struct joiner *joiner, const struct reply *last, uint32_t count, struct buf *out);

/* These three append the changed message to `out`. */
void joiner_frame(struct joiner *joiner, const struct reply *frame, struct buf *out);

/* `detokenised` is the text of joiner_window(), or absent. `out` is NULL if the client is not to see this message. */
void joiner_close(struct joiner *joiner, const struct reply *last, bool cut, struct str detokenised, struct buf *out);

/* After a cut, `out` is NULL. */
void joiner_trailer(struct joiner *joiner, const struct reply *frame, struct buf *out);

/* Both return the number of tokens that the call has added. */
uint32_t joiner_end_call(struct joiner *joiner);
uint32_t joiner_break(struct joiner *joiner);

/* The number of ids that the call has given, counting those of `last`. */
uint32_t joiner_made_with(const struct joiner *joiner, const struct reply *last);

/* Appends the ids since the last cut between two characters, with those of `last`, as the inside of an array. */
void joiner_window(const struct joiner *joiner, const struct reply *last, bool without_final_id, struct buf *out);

/* Appends the last `count` ids, counting those of `last`, in the same form. */
void joiner_tail(const struct joiner *joiner, const struct reply *last, size_t count, struct buf *out);

/* The prompt's ids in the same form, as the first call gave them. It is empty if that gave none. */
static inline struct str joiner_prompt_ids(const struct joiner *joiner)
{
    return json_elements(buf_str(&joiner->kept[REPLY_PROMPT_IDS]));
}

/* The JSON of the message's text. It is absent if the sample has no text to join. */
struct str joiner_text_of(const struct joiner *joiner, const struct reply *message);

/* Sets `joined`, for text_join_free(), to what the text would be if `last` were cut. */
void joiner_preview_text(const struct joiner *joiner, const struct reply *last, struct str detokenised,
                         struct text_join *joined);
