/*
 * llama-server cannot be told a path: a router loads whatever lies at the one that it started with, `served`. On this
 * host, `served` is made a link to the new file. On another, the trainer has to put the file there. Both functions
 * block.
 */
#pragma once

#include "base/util.h"

/* Whether llama_install_file() can be expected to work. It changes nothing. */
bool llama_check_file(const char *path, const char *served, bool is_local, struct error *error);

/* A plain file at `served` is kept beside it, under a name that ends in .replaced. */
bool llama_install_file(const char *path, const char *served, struct error *error);
