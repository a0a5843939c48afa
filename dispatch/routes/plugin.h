/* Between the vLLM plugin's two routes. The daemon never calls a plugin: orders go in the replies to its reports. */
#pragma once

#include "dispatch/routes/routes.h"

/* The format of reports. docs/vllm-plugin.md describes them. */
#define PLUGIN_FORMAT 1

/* The replica of exactly this name, or NULL. */
struct rank_state *plugin_find_replica(const struct fleet *fleet, struct str name);

/* Takes in what a report says of a profile, and adds the member `profile` to its reply. `rank` may be NULL. */
void profile_hear(struct daemon *daemon, const struct rank_state *rank, struct str report, struct buf *reply);
