/*
 * Admits episodes by the memory that they hold, idle ones included.
 *
 * A turn whose context is kept goes on at home, unless that replica is overfull or a much more urgent episode waits.
 * Then the least urgent are parked: their turns are withheld, and their contexts lapse. A turn with no kept context,
 * such as a first one, is withheld until some replica has room for it. None of this applies while the keep time is 0.
 */
#pragma once

#include "scheduler/auto/state.h"

/* Call it as each turn ends. Now and then it chooses the keep time anew, and ranks the withheld turns again. */
void auto_revise_admission(struct sched *s, uint64_t now_ns);

/* These are hooks of the policy. */
bool auto_withholds(struct sched *s, uint64_t now_ns, struct job *job);
struct job *auto_next_release(struct sched *s, uint64_t now_ns);
void auto_explain_withholding(const struct sched *s, uint64_t now_ns, struct buf *out);

/* Where the turn of an episode goes, or NULL to place it like any other job. */
struct replica *auto_place_turn(struct sched *s, const struct offer *offer);

/* Whether the job's context can move to the replica without pushing kept ones out. */
bool auto_has_room_beside_contexts(const struct sched *s, struct replica *replica, const struct job *job,
                                   uint64_t now_ns);
