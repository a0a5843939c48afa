/* One prompt's length history as a stored msgpack map. */
#pragma once

#include "base/vec.h"
#include "predictors/history.h"
#include "trace/pack.h"

#define HISTORY_FORMAT 1

typedef VEC(struct history_entry) history_entries;

void history_encode(struct buf *out, const struct history_entry *entry);

/*
 * Appends to `entries` for each map in `bytes`, up to the first that is torn or damaged.
 * Fails, naming `what`, only for a newer format. *used, unless NULL, is how many bytes were sound.
 */
bool history_decode(struct str bytes, const char *what, history_entries *entries, size_t *used, struct error *error);
