/*
 * Reads the replies and the events of the Responses API and the Messages API into a struct reply. Their keys clash with
 * those of the other routes: a response's `text` is a setting, and its `metadata` is the client's own.
 */
#pragma once

#include "protocol/reply.h"
#include "protocol/route.h"

#define MESSAGE_STOP_FRAME "event: message_stop\ndata: {\"type\":\"message_stop\"}\n\n"

/* These are reply_start() and reply_read() for a reply on any route. */
void reply_start_on(enum route route, struct reply *reply, struct tally *tally, bool is_frame);
bool reply_read_on(enum route route, struct reply *reply, struct str text, struct tally *tally, bool is_frame);
