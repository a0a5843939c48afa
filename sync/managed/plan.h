/* The answer to a plan: what the check phase has found, for a sender that has yet to ask for its sync. */
#pragma once

#include "sync/managed/sync.h"

void plan_describe(const struct sync *sync, struct buf *json);
