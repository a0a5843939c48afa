/* The two ends of a sync's round, where it uses the update core: the drain and the journal, and the commit. */
#pragma once

#include "sync/managed/sync.h"

/* Each begins its phase. */
void round_drain(struct sync *sync);
void round_journal(struct sync *sync);
void round_commit(struct sync *sync);

/* In the drain, picks the round's engines if they are free, and says whether it has. It escalates if that is due. */
bool round_is_picked(struct sync *sync);

/* Ends what is left of the sync's hold on the fleet, and opens the gate. */
void round_release(struct sync *sync);
