/* Ranks episodes by how long they may yet take, so that the likely longest get the memory first. */
#pragma once

#include "scheduler/auto/state.h"

/* The place of a withheld turn among the others. */
struct priority episode_priority(const struct sched *s, const struct episode *episode, uint64_t now_ns);

/* Whether `a` goes before `b` in the queue's order, even if `b` had `margin` times as long to go. */
bool episode_outranks(const struct sched *s, const struct episode *a, const struct episode *b, double margin,
                      uint64_t now_ns);
