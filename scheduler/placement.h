/* Ways to choose a replica that several policies share. */
#pragma once

#include "scheduler/policy.h"

#define SIBLINGS_COUNTED 256 /* only the latest count, which keeps the cost flat when thousands share a prompt */

/* In both, replicas that are equally good take turns. */
struct replica *place_fewest_requests(struct sched *s, struct offer *offer);
struct replica *place_fewest_tokens(struct sched *s, struct offer *offer);

/* Sets `siblings` in each of the offer's replicas to how many of the job's group run there. */
void count_siblings(const struct offer *offer);
