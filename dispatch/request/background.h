/*
 * A background response goes on in its engine after the client has had its answer, or has left its stream. Its call
 * then asks the engine for it until it has ended, so that it keeps its slot, holds up a drain and is traced.
 */
#pragma once

#include "dispatch/request/call.h"

/* Returns true if call->reply says that the response goes on. The first such reply is the client's answer. */
bool background_goes_on(struct call *call);

/* Stops reading the call's reply, and asks for the response after a while. */
void background_follow(struct call *call);

/* Cancels the response if the call has one that has not ended, since it would run on unseen. Returns whether it did. */
bool background_cancel(const struct call *call);
