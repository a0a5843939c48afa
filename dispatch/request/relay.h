/* Reads what an engine sends back. A whole reply is scanned as it comes, and a stream is passed on frame by frame. */
#pragma once

#include "net/http_client.h"

/* Its argument is the call. */
extern const struct http_call_handler relay_handler;
