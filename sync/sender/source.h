/* The weights of a push, one tensor at a time: from a checkpoint, or from the caller. For one thread at a time. */
#pragma once

#include "sync/sender/caller.h"
#include "sync/sender/checkpoint.h"

struct source {
    const struct weights *listed; /* all that will come, or NULL if that is not known */
    struct checkpoint checkpoint; /* empty if the caller gives the tensors */

    /* The tensor in hand. `weight` is NULL after the last. */
    const struct weight *weight;
    const char *data; /* the caller's memory */
    int device;       /* the GPU that holds `data`; -1 for the host or a file */

    struct caller *caller;
    struct weights described;
    struct weight given;
    struct map names;
    size_t taken;
    bool held;
};

/* Close the source whether or not these succeed. */
bool source_open_checkpoint(struct source *source, const char *path, struct error *error);
bool source_open_caller(struct source *source, struct caller *caller, struct error *error);

/* Releases the tensor in hand, and takes the next. */
bool source_next(struct source *source, struct error *error);

/* Copies part of the tensor in hand, which is not on a GPU. */
bool source_read(const struct source *source, uint64_t at, void *to, size_t count, struct error *error);
void source_close(struct source *source);
