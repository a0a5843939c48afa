/* Frees replicas for their update during a rolling sync. */
#pragma once

#include "scheduler/state.h"

/* Marks one more unit of replicas as leaving if that is due, or calls some back. False if nothing has changed. */
bool roll_free_unit(struct sched *s, uint64_t now_ns);
