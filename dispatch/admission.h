/*
 * A short body can stand for a million samples. So a request that has been read waits here, in order of arrival, until
 * there is memory for what it unfolds into. One that exceeds the whole budget enters when no other is unfolded. Nothing
 * that has entered waits for memory again, so a sync or a trainer never waits for anything that is kept out.
 */
#pragma once

#include "base/list.h"

struct entrant {
    void (*enter)(struct entrant *entrant); /* It may leave, and be freed, inside this call. */
    uint64_t bytes;
    bool unsized; /* Its bytes are a guess until it is decoded, so no other such one enters meanwhile. */
    enum { ENTRANT_OUTSIDE, ENTRANT_WAITING, ENTRANT_INSIDE } state;
    struct link link;
};

struct admission {
    struct list waiting;
    uint64_t bytes; /* Those inside hold so much. */
    bool is_sizing; /* One of them is unsized. */
    bool unlimited; /* All may enter, since a daemon that is stopping only turns them away. */
};

/* Calls `enter` now, or from a later admission_let_in(). */
void admission_ask(struct admission *admission, struct entrant *entrant);

/* An unsized entrant has learned its size, and asks again, ahead of all others. */
void admission_ask_again(struct admission *admission, struct entrant *entrant, uint64_t bytes);

/* Call this whenever memory may have been given back. */
void admission_let_in(struct admission *admission);

/* These give back a part of an entrant's memory, and all of it. The second is right in any state. */
void admission_give_back(struct admission *admission, struct entrant *entrant, uint64_t bytes);
void admission_leave(struct admission *admission, struct entrant *entrant);
