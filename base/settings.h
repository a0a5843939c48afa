/* The machinery of settings. A table of rows drives parsing, `--help` and the reference page. */
#pragma once

#include "base/buf.h"

struct setting;

struct setting_type {
    /* May fill `error` with more than `accepts` says. `text` outlives `field`. */
    bool (*parse)(const struct setting *setting, const char *text, void *field, struct error *error);
    const char *accepts; /* This is NULL where the row's own bounds or choices say it. */
};

struct setting {
    const char *flag;     /* The flag "max-inflight" is also the variable TAILGATE_MAX_INFLIGHT. */
    const char *fallback; /* It is parsed like a user's value. NULL leaves the field zero. */
    const struct setting_type *type;
    size_t offset;
    uint64_t commands; /* This has a bit for each command that reads it. */
    const char *help;

    const char *zero_word;            /* This word, such as "auto", stands for 0. */
    uint64_t min, max;                /* These bound a count, size or duration. A `max` of 0 is the type's own. */
    const char *(*choice)(int index); /* It gives the name of each choice, and NULL past the last. */
    bool flag_only;
    bool secret; /* Its value is never echoed. */
};

extern const struct setting_type setting_text;     /* The field is a const char *. */
extern const struct setting_type setting_count;    /* The field is a uint32_t. */
extern const struct setting_type setting_size;     /* The field is a uint64_t, in bytes. */
extern const struct setting_type setting_duration; /* The field is a uint64_t, in nanoseconds. */
extern const struct setting_type setting_positive; /* The field is a double. */
extern const struct setting_type setting_fraction; /* The field is a double. */
extern const struct setting_type setting_choice;   /* The field is an int. */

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

/* Reads "250ms", "1.5s", "10m" or "2h". */
bool duration_parse(struct str text, uint64_t *ns);

/* The index of `name` among choices, or -1. */
int choice_find(const char *(*choice)(int index), struct str name);

/* The choices, separated by commas. */
void choice_list(const char *(*choice)(int index), struct buf *out);
