/* The calls about one stored response, which go to the engine that has it. They generate nothing, and pass no gate. */
#pragma once

#include "dispatch/state.h"

/* The method that `request` should have, or NULL if its path is none of these. */
const char *stored_response_method(const struct http_message *request);

/* Takes a request whose head has arrived. */
void stored_response_route(struct daemon *daemon, struct http_exchange *exchange);
