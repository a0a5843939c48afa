/* The check of the engines that TAILGATE_ENGINES lists. */
#pragma once

#include "cli/doctor/findings.h"
#include "engines/fleet.h"

struct fleet_nccl doctor_check_engines(struct findings *findings, const struct fleet_options *options);
