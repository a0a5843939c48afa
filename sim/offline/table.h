/*
 * The tables that `tailgate sim` prints for one input: table.c compares policies, modes.c the modes of a sync, and
 * async_table.c policies under an asynchronous trainer.
 */
#pragma once

#include "base/buf.h"
#include "scheduler/policy.h"
#include "sim/offline/input.h"
#include "sim/offline/options.h"

/* Each policy's name, then those of the references; NULL past the last. */
const char *table_row_name(int row);

/* The policy that a row runs. False for the lower bound, and for a row that needs hints which the input lacks. */
bool table_row_policy(const struct input *input, int row, struct policy *policy);

/* `rows` has a bit for each row. Each figure is a mean over `orders` of arrival, the first of which is the file's. */
void table_write(const struct input *input, const struct simulation_options *options, unsigned rows, uint32_t orders,
                 bool as_json, struct buf *out);

/* Whether anything is said of the trainer. */
bool modes_wanted(const struct trainer *trainer);

/* What is 0 in `given` takes its default. Each figure is over `orders` of arrival. */
void modes_write(const struct input *input, const struct simulation_options *options, const struct trainer *given,
                 const struct policy *policy, uint32_t orders, bool as_json, struct buf *out);

/* Gives an asynchronous trainer its defaults. False if the flags do not describe one. */
bool async_complete(struct trainer *trainer, const struct input *input, struct error *error);
void async_write(const struct input *input, const struct simulation_options *options, const struct trainer *trainer,
                 unsigned rows, uint32_t orders, bool as_json, struct buf *out);
