/* The machinery of settings. A table of rows drives parsing, `--help` and the reference page. */
#pragma once

#include "base/buf.h"

struct setting;

struct setting_type {
    /* May fill `error` with more than `accepts` says. `text` outlives `field`. */
    bool (*parse)(const struct setting *setting, const char *text, void *field, struct error *error);
    const char *accepts; /* NULL where the row's own bounds or choices say it */
};

struct setting {
    const char *flag;     /* "max-inflight" is also the variable TAILGATE_MAX_INFLIGHT */
    const char *fallback; /* parsed like a user's value; NULL leaves the field zero */
    const struct setting_type *type;
    size_t offset;
    uint64_t commands; /* a bit for each command that reads it */
    const char *help;

    const char *zero_word;            /* a word, such as "auto", that stands for 0 */
    uint64_t min, max;                /* of a count, size or duration; a `max` of 0 is the type's own */
    const char *(*choice)(int index); /* the name of each choice, and NULL past the last */
    bool flag_only;
    bool secret; /* never echoed */
};

extern const struct setting_type setting_text;     /* const char * */
extern const struct setting_type setting_count;    /* uint32_t */
extern const struct setting_type setting_size;     /* uint64_t, bytes */
extern const struct setting_type setting_duration; /* uint64_t, nanoseconds */
extern const struct setting_type setting_positive; /* double */
extern const struct setting_type setting_fraction; /* double */
extern const struct setting_type setting_choice;   /* int */

struct settings {
    const struct setting *rows;
    size_t count;
};

/* Fills `config` from the defaults, then the environment, then `arguments` (ended by NULL). */
bool settings_load(struct settings table, unsigned command, char **environment, char **arguments, void *config,
                   struct error *error);

/* Logs a warning, with the nearest name, for each TAILGATE_* variable that is not in the table. */
void settings_warn_unknown(struct settings table, char **environment);

void settings_help(struct settings table, unsigned command, struct buf *out);
void settings_markdown(struct settings table, unsigned command, struct buf *out);

/* "250ms", "1.5s", "10m" or "2h". */
bool duration_parse(struct str text, uint64_t *ns);

/* The index of `name` among choices, or -1. */
int choice_find(const char *(*choice)(int index), struct str name);

/* The choices, separated by commas. */
void choice_list(const char *(*choice)(int index), struct buf *out);
