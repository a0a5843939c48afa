/*
 * The text of a generation that was cut. Pieces of text simply add up, unless a cut falls inside a character. The join
 * is then open: the next call's text is wrong, each engine in its own way, and is replaced by what the engine's
 * /detokenize makes of the window, which is the ids since the last clean cut. A struct of zeros is an empty text.
 */
#pragma once

#include "base/buf.h"

struct text_join {
    struct buf text; /* This is the text that is known to be right, decoded. */
    bool open;
    size_t window_text_at, window_ids_at; /* The window begins here in the text, and in the ids. */
    struct buf withheld;                  /* The engine's own text waits here while the join is open. */
    bool withheld_begins_right;           /* That text began at a clean cut, and only its end is in doubt. */
    bool doubted;                         /* /detokenize has just failed, and may work at the next cut. */
    bool unrepaired;                      /* The text may be wrong, because /detokenize could not be had. */
};

void text_join_free(struct text_join *text_join);

/* The copy is to be freed too. */
void text_join_copy(const struct text_join *text_join, struct text_join *copy);

/* Adds text from the middle of a call. `value` is a JSON string. */
void text_join_add(struct text_join *text_join, struct str value);

/*
 * Takes the text of a call's last message, and the window's detokenised text if that could be had. `ids_end` is the
 * length of the ids' text with this message's in it. With `whole_characters`, an unfinished one is left out and opens
 * the join.
 */
void text_join_close(struct text_join *text_join, struct str value, struct str detokenised, bool whole_characters,
                     size_t ids_end);

/* Nothing could tell whether this cut is clean. The join is opened if asking again may work, or else marked. */
void text_join_doubt(struct text_join *text_join, bool may_ask_again);

/* The text of the message that is about to close the call has too much or too little at its end. */
void text_join_distrust(struct text_join *text_join);

/* The call was lost, so nothing says where it stopped. */
void text_join_break(struct text_join *text_join);

bool text_ends_inside_character(struct str text);
