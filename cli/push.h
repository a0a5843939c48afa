/* The settings of `tailgate push`. */
#pragma once

struct push_config {
    const char *unused;
};
