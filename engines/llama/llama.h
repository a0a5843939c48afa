/* The models of a llama-server in router mode: its list of them, and their files. */
#pragma once

#include "engines/engine.h"

/* The entry of the model that tailgate serves from it, in its answer to /models. */
struct str llama_served_model(const struct engine *engine, struct str models);

/* Whether the command line of a model's child process has `flag`. If a word follows that, it is put in *next. */
bool llama_has_argument(struct str model, const char *flag, struct str *next);

/* Each of these is a step's `work`. The first changes nothing, and says whether the second can be expected to work. */
bool llama_check_file(const struct step_files *files, struct error *error);
bool llama_install_file(const struct step_files *files, struct error *error);
