/* Every setting of every command. The table in config.c is their one definition. */
#pragma once

#include "base/settings.h"
#include "trace/dump.h"

enum command_bit {
    FOR_SERVE = 1 << 0,
    FOR_ENGINE = 1 << 1,
    FOR_TRACE = 1 << 2,
    FOR_TOP = 1 << 3,
    FOR_DEMO = 1 << 4,
};

struct config {
    int log_level, log_format;
    struct store_options store;

    struct {
        struct dump_query query;
        const char *output, *input;
    } trace;
};

extern const struct settings config_settings;

/* Fills in what has no fixed default. */
bool config_finish(struct config *config, struct error *error);
