/* The check of a fleet that comes from Dynamo. */
#pragma once

#include "cli/doctor/findings.h"
#include "engines/fleet.h"

/* This runs in place of doctor_check_engines(), where TAILGATE_DYNAMO_URL or TAILGATE_DYNAMO_FRONTEND is set. */
struct fleet_nccl doctor_check_dynamo(struct findings *findings, const struct fleet_options *options);
