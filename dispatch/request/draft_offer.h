/* Finds the ids of a sample that is about to end, for the sampler that measures what speculation would give. */
#pragma once

#include "dispatch/request/call.h"

/* Call it when call->reply is the call's last message, and before that is joined to the others. */
void draft_offer(struct call *call);
