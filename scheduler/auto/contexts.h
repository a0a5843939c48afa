/*
 * The contexts that idle episodes have left in each replica's prefix cache.
 *
 * An engine caches in the memory that its batch leaves free, and drops what was used least recently. So a context
 * cannot be pinned. It survives a tool call only if little enough else comes meanwhile, and the contexts of episodes
 * that have ended take their turn like any other. Those younger than the keep time are `kept`, and count as load.
 */
#pragma once

#include "scheduler/auto/state.h"

/* The job's turn has ended, and its context stays behind. */
void contexts_add(struct job *job, uint64_t output_tokens);
void contexts_remove(struct episode *episode);
void contexts_flush(struct sched *s);

/* Brings the replica's cache up to the present. */
void contexts_settle(const struct sched *s, struct replica *replica, uint64_t now_ns);

/* A kept context whose episode is withheld will soon be out of the way. */
void contexts_set_parked(struct episode *episode, bool parked);

/* The replica's batch and its kept contexts, in tokens. Settle it first. */
double contexts_load(const struct replica *replica, uint64_t now_ns);

/* When the replica's oldest kept context stops counting; 0 if it has none. */
uint64_t contexts_expiry_ns(const struct sched *s, const struct replica *replica);

/* How long to keep a context so that a full replica serves the most turns. It is 0 if keeping gains next to nothing. */
uint64_t contexts_best_keep_ns(const struct turn_forecast *turns, const struct step_cost *cost, double kv_tokens,
                               double slots);
