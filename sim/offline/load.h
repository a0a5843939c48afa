/* Reads an input from a file. */
#pragma once

#include "sim/offline/input.h"

/* Tells the format from the content. `max_tokens`, unless 0, replaces the limits in the file. */
bool input_load(struct input *input, const char *path, uint32_t max_tokens, struct error *error);

/* These are its readers, in lengths_csv.c and trace.c. */
bool input_read_csv(struct input *input, struct str text, struct error *error);
bool input_read_jsonl(struct input *input, struct str text, struct error *error);
bool input_read_msgpack(struct input *input, const char *path, struct error *error);
