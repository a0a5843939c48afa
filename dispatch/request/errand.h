/* A short question to a call's engine, about tokens that the call has made. The call waits for the answer. */
#pragma once

#include "dispatch/request/call.h"

/* Returns the empty buffer in which to write the next errand's body. */
struct buf *errand_body(struct call *call);

/* `heard` is called from the loop. `status` is 0 if there was no reply, and `json` is absent unless that is 200. */
void errand_start(struct call *call, const char *path, void (*heard)(struct call *call, int status, struct str json));
