/* A transfer by a worker extension, whose methods and arguments the sync's request names. */
#pragma once

#include "engines/steps.h"

/* The request's name for each call, and NULL past the last. */
const char *extension_call_name(int call);

/* The error names what is wrong with one of the request's calls. */
bool extension_check(struct str call, struct error *error);

/* The rest are for a step whose `tag` is an enum collective_call. The first is its `when`. */
bool extension_has_call(const struct step_context *context);

/* Returns the method's name, as JSON. */
struct str extension_method(const struct step_context *context);

/* Writes the call's "args" and "kwargs", placeholders filled in, as members of the object that `out` has open. */
void extension_put_arguments(const struct step_context *context, struct buf *out);
