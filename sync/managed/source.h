/* A checkpoint as this host sees it: its marker files, and whether its weights have changed. It looks off the loop. */
#pragma once

#include "net/worker.h"

struct source_look;

struct source_question {
    const char *path;
    const char *marker;   /* must exist; may be NULL, as may the next two */
    const char *writable; /* a marker that will be written: its folder must allow that */
    const char *publish;  /* contents to give that marker now */
};

struct source_answer {
    bool marker_missing;
    bool absent;         /* Nothing on this host has that name. */
    uint64_t mark;       /* changes with the files of weights; below 2^63, and 0 if none can be seen from here */
    const char *problem; /* or NULL */
};

typedef void source_done_fn(void *arg, const struct source_answer *answer);

/* Sets *look until it is done. The question is copied. */
void source_look(struct source_look **look, struct worker *worker, const struct source_question *question,
                 source_done_fn *done, void *arg);

/* Whether two paths lie in one folder, or differ only in their numbers, as a run's checkpoints do. */
bool source_paths_are_kin(const char *one, const char *other);

/* `done` will not be called. Does nothing if *look is NULL. */
void source_cancel(struct source_look **look);
