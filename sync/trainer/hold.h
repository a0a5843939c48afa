/* Keeps admission closed for a trainer: through its pause, its sleep, or an update that came with neither. */
#pragma once

#include "sync/trainer/call.h"

/* The first closes the gate unless it is closed, and the second waits for the requests that must end first. */
stage_fn hold_begin, hold_drain;

/* This comes right before a pause is passed on. */
stage_fn hold_claim_pause;

/* These come after a call has been passed on. */
stage_fn hold_note_flush, hold_note_pause, hold_note_resume, hold_note_sleep, hold_note_wake;

/* Opens the gate if no pause, sleep or update is in force. */
stage_fn hold_release;

void hold_free(struct hold *hold);
