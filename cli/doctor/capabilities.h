/* Reads a survey's pages with the daemon's own readers, so that `doctor` judges an engine by the facts that a sync
 * would. */
#pragma once

#include "cli/doctor/findings.h"
#include "cli/doctor/survey.h"

/* Adds what the release and the flags of a vLLM or an SGLang rule out, for syncs and for cutting. */
void doctor_check_capabilities(struct findings *findings, const struct survey *survey,
                               const struct fleet_options *options);
