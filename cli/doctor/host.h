/* The checks of this host: the state folder, limits, and NCCL. */
#pragma once

#include "cli/config.h"
#include "cli/doctor/findings.h"

void doctor_check_state_folder(struct findings *findings, const char *folder);
void doctor_check_limits(struct findings *findings);
void doctor_check_nccl(struct findings *findings, const struct sender_settings *sender, struct fleet_nccl fleet);
