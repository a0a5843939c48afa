#include "dispatch/request/held.h"

#include "net/limits.h"

static struct spool *spool_of(struct held *held, size_t index)
{
    VEC_FOR_EACH (buffer, &held->buffers)
        if (buffer->index == index)
            return &buffer->spool;
    return &VEC_ADD(&held->buffers, (struct held_buffer){.index = index})->spool;
}

void held_settle(struct held *held, struct joiner *joiner, size_t spare)
{
    if (!joiner)
        return;
    uint64_t charge = sizeof *joiner + joiner->splice.added.cap;
    for (size_t i = 0; i < JOINER_BUFFERS; i++) {
        struct buf *buf = joiner_buffer(joiner, i);
        if (i < spare && spool_is_worth_it(buf))
            spool_settle(spool_of(held, i), buf);
        else
            charge += buf->cap;
    }
    usage.buffer_bytes += charge - held->charge;
    held->charge = charge;
}

void held_restore(struct held *held, struct joiner *joiner, size_t needed)
{
    VEC_FOR_EACH (buffer, &held->buffers)
        if (buffer->index < needed)
            spool_restore(&buffer->spool, joiner_buffer(joiner, buffer->index));
}

void held_free(struct held *held)
{
    VEC_FOR_EACH (buffer, &held->buffers)
        spool_free(&buffer->spool);
    VEC_FREE(&held->buffers);
    usage.buffer_bytes -= held->charge;
    held->charge = 0;
}
