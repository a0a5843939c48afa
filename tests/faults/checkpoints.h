/* The trainer's checkpoints. */
#pragma once

#include "tests/faults/world.h"

/* Gives the trainer the weights `version`, and writes them. */
void checkpoint_write(int version);

const char *checkpoint_path(void);

/* Returns the weights that an engine finds at `path`, which is a JSON string. */
int checkpoint_read(struct str path);
