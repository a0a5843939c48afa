#include "net/spool.h"

#include "net/limits.h"

static void charge(struct spool *spool, uint64_t bytes)
{
    usage.buffer_bytes += bytes - spool->charge;
    spool->charge = bytes;
}

void spool_settle(struct spool *spool, struct buf *buf)
{
    charge(spool, 0);
    if (spool_is_worth_it(buf) && (spool->front.len || !memory_is_plentiful(buf->cap))) {
        size_t front = buf->len > KIB ? buf->len - SPOOL_KEPT_BYTES : 0;
        struct buf whole = buf_take(buf);
        stash_add(&spool->front, str_slice(buf_str(&whole), 0, front));
        buf_add_str(buf, str_slice(buf_str(&whole), front, whole.len));
        buf_free(&whole);
    }
    charge(spool, buf->cap);
}

void spool_restore(struct spool *spool, struct buf *buf)
{
    charge(spool, 0);
    if (!spool->front.len)
        return;
    struct buf end = buf_take(buf);
    char *into = buf_reserve(buf, spool->front.len + end.len + 1);
    buf->len = stash_peek(&spool->front, into, spool->front.len);
    stash_free(&spool->front);
    buf_add_str(buf, buf_str(&end));
    buf_free(&end);
}

void spool_free(struct spool *spool)
{
    charge(spool, 0);
    stash_free(&spool->front);
}
