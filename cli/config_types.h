/* The types and choices of those settings that base/settings.h has none for. */
#pragma once

#include "base/settings.h"

extern const struct setting_type type_endpoint, type_engines, type_hosts, type_url, type_token, type_faults, type_redis,
    type_run, type_name_filter, type_time_filter, type_rows, type_fleet;

/* The name of each choice, and NULL past the last. */
const char *toggle_name(int toggle);
const char *sim_cutting_name(int index);
const char *sim_format_name(int index);
