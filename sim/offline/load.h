/* Reads an input from a file. */
#pragma once

#include "sim/offline/input.h"

/* Tells the format from the content. `max_tokens`, unless 0, replaces the limits in the file. */
bool input_load(struct input *input, const char *path, uint32_t max_tokens, struct error *error);
