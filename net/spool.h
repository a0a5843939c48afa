/*
 * Counts a buffer in the memory budget, and sets its front aside in a stash while memory is short. Its owner may go on
 * appending to it, and restores it before reading it. A spool of zeros is ready for use.
 */
#pragma once

#include "net/stash.h"

#define SPOOL_KEPT_BYTES 2 /* So much of the end always stays, so the buffer does not look empty. */

struct spool {
    struct stash front;
    uint64_t charge;
};

/* Call this whenever the buffer has changed, and will not be read for a while. Its bytes may move. */
void spool_settle(struct spool *spool, struct buf *buf);

/* Makes the buffer whole again. It does not count until it is next settled. */
void spool_restore(struct spool *spool, struct buf *buf);
void spool_free(struct spool *spool);

/* Whether spool_settle() would set some of this buffer aside, if memory were short. */
static inline bool spool_is_worth_it(const struct buf *buf)
{
    return buf->cap > 2 * KIB;
}
