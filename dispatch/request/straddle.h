/* Finds a stop string that straddles a cut, which no engine would see. */
#pragma once

#include "dispatch/request/call.h"

/* Whether the sample's next call has to be a bridge: one token, for which we look for the stop strings ourselves. */
bool straddle_needs_bridge(const struct sample *sample);

/* These two are stages of piece_end(). The second leaves call->reply saying `stop`, if a bridge completes a string. */
bool straddle_measure(struct call *call);
bool straddle_check(struct call *call);
