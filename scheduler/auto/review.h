/* Reviews each replica's batch every so many steps, and cuts the jobs that should leave it. */
#pragma once

#include "scheduler/auto/state.h"

/* Makes sure that the replica's batch is reviewed in time; with `can_relieve`, before its memory runs out. */
void auto_book_review(struct sched *s, uint64_t now_ns, struct replica *replica, bool can_relieve);

/* Reviews one batch that is due, so that a large fleet's reviews are spread over many calls. */
void auto_review(struct sched *s, uint64_t now_ns);
