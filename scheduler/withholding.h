/*
 * A policy may keep a job that has yet to run out of the queue, although a replica has a slot for it.
 *
 * The policy decides which jobs, and when they go on. This sees to it that none waits for longer than the limit, for a
 * fleet that is down, or across a sync.
 */
#pragma once

#include "scheduler/state.h"

/* Queues a job that has yet to run, unless the policy withholds it. */
void withholding_offer(struct sched *s, uint64_t now_ns, struct job *job);

/* Offers the policy those queued jobs again that have yet to run. It asks for that when it begins to withhold. */
void withholding_offer_queued(struct sched *s, uint64_t now_ns);

/* Takes a withheld job out of that state, and leaves it in no queue. */
void withholding_remove(struct sched *s, uint64_t now_ns, struct job *job);

/* Queues one withheld job whose time is up or that the policy lets go. It is false if there is none. */
bool withholding_release_one(struct sched *s, uint64_t now_ns);
void withholding_release_all(struct sched *s, uint64_t now_ns);

/* When a job may next be released; 0 for never. */
uint64_t withholding_wake_ns(const struct sched *s);

/* The job that has been withheld for longest, or NULL. */
const struct job *withholding_oldest(const struct sched *s);
