/* The subcommands. Each returns its exit status. */
#pragma once

#include "cli/config.h"

#define EXIT_USAGE 2

int command_serve(struct config *config);
int command_engine(struct config *config);
int command_top(struct config *config);
int command_sim(struct config *config);
int command_trace(struct config *config);
int command_push(struct config *config);
int command_replay(struct config *config);
int command_doctor(struct config *config);
