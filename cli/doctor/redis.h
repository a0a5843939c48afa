/* The check of the Redis server that holds traces and history. */
#pragma once

#include "cli/config.h"
#include "cli/doctor/findings.h"

void doctor_check_redis(struct findings *findings, const struct store_options *store);
