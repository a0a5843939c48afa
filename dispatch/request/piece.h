/* The end of a call that is one piece of a generation. */
#pragma once

#include "dispatch/request/call.h"

/* Whether call->reply ends only the call, and not the sample. */
bool piece_is_cut(const struct call *call);

/* Joins the call's reply to those before it, and then ends the sample or queues it again. */
void piece_end(struct call *call);
