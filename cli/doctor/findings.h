/* What `tailgate doctor` finds, gathered into sections and printed. */
#pragma once

#include "base/buf.h"
#include "base/vec.h"

enum finding_level {
    FINDING_OK,
    FINDING_NOTE, /* Something optional is off. */
    FINDING_WARN, /* A run works, but worse. */
    FINDING_FAIL, /* A run does not work. */
    FINDING_LEVELS,
};

struct finding {
    enum finding_level level;
    char *text, *fix;
    struct buf engines;
    size_t engine_count;
};

struct findings {
    VEC(struct finding) list; /* These belong to the section in progress. */
    const char *engine;       /* The next findings are about this engine, unless it is NULL. */
    size_t engine_count, counts[FINDING_LEVELS];
};

/* `fix` may be NULL. Engines with the same finding share one entry. */
void findings_add(struct findings *findings, enum finding_level level, const char *fix, const char *format, ...)
    PRINTF_LIKE(4, 5);

/* Prints what has been added since the last section. */
void findings_print_section(struct findings *findings, const char *title);
