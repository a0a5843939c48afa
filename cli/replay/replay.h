/* The settings of `tailgate replay`. */
#pragma once

#include "base/util.h"

struct replay_config {
    const char *tokens; /* This is a path, or NULL. */
    uint64_t tool_ns;
    int salt, as_json;
};
