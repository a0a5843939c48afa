/*
 * The end of a trainer's update. Unless it was refused outright, the fleet's version moves on even if no engine reached
 * it: the trainer may not have noticed, and would take the old weights' tokens for new.
 */
#pragma once

#include "sync/trainer/call.h"

/* A new label would hide that an engine has restarted since its load, so this reads the update's own back first. */
stage_fn settle_check_labels;

/* Frozen requests go on at a resume or a last wake, so this settles the update before that call is passed on. */
stage_fn settle_before_running;

/* Settles an update that no pause, sleep, open bracket or loose bucket keeps open. */
stage_fn settle_if_over;

/* Settles the update that is open, if there is one. */
stage_fn settle_now;

void settle_free(struct trainer_update *update);
