/* A client's own timeout counts the time in tailgate's queue. This notices such timeouts, and has ours to avoid them.
 */
#pragma once

#include "dispatch/request/request.h"

/* Puts a request that has just been submitted under TAILGATE_QUEUE_TIMEOUT. */
void timeouts_arm(struct request *request);

/* This is for `daemon->queue_timer`. */
void timeouts_turn_away(void *arg);

/* The request's client has left before its end. */
void timeouts_note_departure(const struct request *request);
