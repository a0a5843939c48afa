/* Reports what an engine's release and flags rule out, by the rules that the daemon's syncs and cuts go by. */
#pragma once

#include "cli/doctor/findings.h"
#include "engines/engine.h"

/* `uncuttable_fix` is the advice for an engine of this kind whose own settings rule out cutting. */
void doctor_check_capabilities(struct findings *findings, const struct engine *engine, const char *uncuttable_fix);
