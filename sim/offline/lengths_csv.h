/* Reads an input from CSV text. */
#pragma once

#include "sim/offline/input.h"

bool input_read_csv(struct input *input, struct str text, struct error *error);
