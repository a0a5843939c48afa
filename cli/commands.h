/* The subcommands. Each returns its exit status. */
#pragma once

#include "base/log.h"
#include "cli/config.h"

#include <stdlib.h>

#define EXIT_USAGE 2

int command_serve(struct config *config);
int command_engine(struct config *config);
int command_top(struct config *config);
int command_sim(struct config *config);
int command_trace(struct config *config);
int command_push(struct config *config);
int command_replay(struct config *config);
int command_doctor(struct config *config);

/* `tailgate trace` lends this to `tailgate sim`. It writes what the query selects to a file, and closes the reader. */
bool dump_to_file(struct reader *reader, const struct dump_query *query, const char *path, struct error *error);

/* Logs the error unless the command is `done`, and returns its exit status. */
static inline int exit_status(bool done, const struct error *error)
{
    if (!done)
        log_error("%s", error->text);
    return done ? EXIT_SUCCESS : EXIT_FAILURE;
}
