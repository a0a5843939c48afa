/* The settings of `tailgate replay`. */
#pragma once

struct replay_config {
    const char *unused;
};
