/* The routes of a Dynamo worker's system port, and how a trainer's calls to vLLM's own routes are put to them. */
#pragma once

#include "engines/engine.h"

#define JOIN_GROUP "/engine/init_weights_update_group"
#define UPDATE "/engine/update_weights_from_distributed"
#define GET_LABEL "/engine/get_weight_version"
#define LEAVE_GROUP "/engine/destroy_weights_update_group"

/* A worker's version while vLLM's update is open, and at any other time between its first update call and its last. */
#define OPEN "update-open"
#define UNFINISHED "unfinished"

/* This is the kind's `translate`. The port sets a version with each update call, so the last must carry `label`. */
bool system_port_translate(const struct engine *engine, struct str target, struct str body, const char *label,
                           struct admin_call *out);
