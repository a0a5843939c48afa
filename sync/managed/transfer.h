/*
 * The phases in which weights move. Each call of a collective goes to all of its engines at once, since each blocks
 * until every rank has made it; the next goes when all have answered. When one engine fails, its whole group has.
 * If it only refused a call, those that have taken no weights are spared. Engines that reload from disk do so
 * meanwhile.
 */
#pragma once

#include "sync/managed/sync.h"

/* Each begins its phase. */
void transfer_join(struct sync *sync);
void transfer_begin(struct sync *sync);
void transfer_leave(struct sync *sync);

/* The sync's `grace` timer calls this. */
void transfer_on_grace_over(void *arg);

/* Adds to a request that has more buckets to come. `tensors` may be absent. */
bool transfer_add_bucket(struct sync *sync, struct str tensors, bool more, struct error *error);

/* The sender has finished broadcasting this many buckets. */
bool transfer_confirm(struct sync *sync, uint64_t buckets, struct error *error);

/* The sender gives up: on the group of `kind`, or on all if that is NULL. */
void sync_give_up(struct sync *sync, const char *kind, const char *why);
