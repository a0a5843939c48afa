/* Inside the store: what each of its two backends provides, and how they report trouble. */
#pragma once

#include "trace/store/reader.h"

struct store *file_store_open(struct event_base *base, const struct store_options *options, struct history *history,
                              struct error *error);
struct reader *file_reader_open(const char *state_dir, struct error *error);

struct store *redis_store_open(struct event_base *base, const struct store_options *options, struct history *history);
struct reader *redis_reader_open(const struct store_options *options, struct error *error);

void store_init(struct store *store, struct event_base *base);
void store_count_dropped(struct store *store, uint64_t count);

/* Logs when a problem begins, and when it ends, which is told by NULL. It lasts a while beyond the last record lost. */
void store_set_problem(struct store *store, const char *problem);
