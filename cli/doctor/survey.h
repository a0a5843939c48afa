/* Identifies, describes and polls every engine with the daemon's own steps, and keeps the pages that came back. */
#pragma once

#include "base/vec.h"
#include "engines/fleet.h"

#define ENGINES_AT_ONCE 128 /* Even a limit of 256 descriptors allows this many. */

/* A loop, and as much of a fleet as admin calls need. */
struct visit {
    struct fleet fleet;
    size_t unfinished;
};

void visit_init(struct visit *visit, const struct fleet_options *options);
void visit_free(struct visit *visit);

/* The first blocks until the second has been called once for each piece of work that is `unfinished`. */
void visit_run(struct visit *visit);
void visit_finish_one(struct visit *visit);

struct page {
    char *path;
    int status; /* This is 0 if the page was not asked for, or did not come. */
    struct buf body;
    struct str json; /* This is absent unless the status is 200. */
};

struct survey {
    struct engine *engine; /* It is in no fleet. */
    VEC(struct page) pages;

    /* These tell of a call that got no answer. `problem` is NULL if there was none. */
    char *silent_target, *problem;
    enum http_outcome outcome;
    bool is_unusable; /* That call was one of those that show what an engine is and that it is alive. */

    struct visit *visit;
    struct call_sequence sequence;
    enum { SURVEY_IDENTIFY, SURVEY_DESCRIBE, SURVEY_POLL, SURVEY_CHECK } stage;
    struct rank_state rank;
};

/* The first answer from this path, whatever the query was. */
const struct page *survey_page(const struct survey *survey, const char *path);

/* Blocks. Returns a survey for each entry of `urls`, for surveys_free(). */
struct survey *surveys_run(struct visit *visit, const char *urls, size_t *count);
void surveys_free(struct survey *surveys, size_t count);
