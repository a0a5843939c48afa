/* A transfer by a worker extension, whose methods and arguments the sync's request names. */
#pragma once

#include "base/json/json.h"
#include "engines/sync_task.h"

/* The request's name for each call, and NULL past the last. */
const char *extension_call_name(int call);

/* The error names what is wrong with one of the request's calls. */
bool extension_check(struct str call, struct error *error);

/* The method's name, as JSON. Absent if the request has no such call. */
struct str extension_method(const struct sync_task *task, enum collective_call call);

/* Writes the call's "args" and "kwargs", placeholders filled in, as members of the object that `out` has open. */
void extension_put_arguments(const struct sync_task *task, enum collective_call call, struct buf *out);
