/*
 * The calls by which a trainer changes the weights. Engines are labelled before their weights are touched, and the
 * label is read back when the update is settled: an engine that has restarted in between has lost it.
 */
#pragma once

#include "sync/trainer/call.h"

/* Takes the engines out of routing unless an update is open already, and journals what a restart must know. */
stage_fn change_begin;

/* Chooses the members that the call goes to. */
stage_fn change_choose;

/* These prepare the chosen engines: they end an update that was left open, look at the checkpoint, and label them. */
stage_fn change_close_old, change_look_at_checkpoint, change_label, change_note_labels;

/* These come after the call has been passed on. */
stage_fn change_note, change_note_sleep, change_note_unload;

/* The update that is open, if there is one, lacks a part that tailgate could not pass on. */
void change_spoil(struct trainer_update *update);
