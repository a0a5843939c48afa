/*
 * An engine keeps the responses of the Responses API in its own memory. So a request that goes on from one is bound to
 * that engine, and is the next turn of the same episode.
 */
#pragma once

#include "dispatch/request/call.h"

#define CHAIN_NAME_BYTES 24

/* The engine that is known to have made the response, or NULL. */
struct engine *stored_engine(const struct daemon *daemon, struct str id);

/* Completes the spec of a request to the Responses API. The name of its session may be written to `name`. */
void stored_bind(struct request *request, struct job_spec *spec, char name[CHAIN_NAME_BYTES]);
void stored_unbind(struct request *request);

/* Remembers the response that call->reply names, if it is the call's first to name one. */
void stored_note_reply(struct call *call);

/* Fails the requests that wait for an engine which is out of service, since they would hold up all behind them. */
void stored_sweep(struct daemon *daemon);
