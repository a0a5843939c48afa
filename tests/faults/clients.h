/* The clients, which ask for generations and check what they get. */
#pragma once

#include "tests/faults/world.h"

#define MAX_TOKENS 16

/* A prompt is the position of its first output token, and the client's number. */
#define PROMPT_TOKENS 2
#define POSITIONS_PER_PROMPT 20

void clients_send(void *unused);
void clients_send_some(uint64_t within_ns);

/* The trainer is about to abort every request. */
void clients_expect_abort(void);

/* Checks that each client got the version that was due when it came. Every update must have ended. */
void clients_check_arrivals(void);

void clients_reset(void);
