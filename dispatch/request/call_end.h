/* The ways in which a call ends without being joined to others. Each ends it now, or after asking the engine. */
#pragma once

#include "dispatch/request/call.h"

/* Ends the sample too, and takes over `body`. */
void call_end_sample(struct call *call, enum finish finish, struct buf *body);

/* Ends the sample, and gives its client what the engine sent. */
void call_end_as_it_is(struct call *call);

/* The connection failed, or the reply is useless. The sample is placed again, if it has tries left. */
void call_end_lost(struct call *call, enum http_outcome outcome, const char *problem);

/* This does the same for a reply with status 200 that holds no sample. `flaw` says what is wrong with it. */
void call_end_broken(struct call *call, const char *flaw);

/* Ends the call if `status` stands for back-pressure or may be the engine's fault. Otherwise returns false. */
bool call_end_on_error(struct call *call, int status, const struct http_message *reply);
