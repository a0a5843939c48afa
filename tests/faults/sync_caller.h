/* A trainer that asks for managed syncs, at /tailgate/v1/sync. */
#pragma once

/* The attempt ends with course_end_attempt(). */
void sync_caller_begin(void);

/* These are its mishaps. */
void sync_caller_leave(void);
void sync_caller_repeat(void);
void sync_caller_give_up(void);
void sync_caller_stall(void);

void sync_caller_reset(void);
