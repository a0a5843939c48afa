/* Which of a sample's tokens came from which version of the weights. */
#pragma once

#include "dispatch/request/request.h"

/* Adds the sample's spans, in order or `summed` by version. They borrow their versions from the sample. */
void spans_of(const struct sample *sample, bool summed, version_spans *spans);

/* Adds the samples' spans, summed by version, as a JSON array. Adds nothing if there is only one version. */
void spans_describe(const struct sample *samples, size_t count, struct buf *json);

/* A split request's sample is giving up its slot, so its spans are kept for spans_describe() of the whole request. */
void spans_retire(const struct sample *sample);

/* The version that made the newest token of these samples. With no token, that of the last call; with none, NULL. */
const char *spans_last_version(const struct sample *samples, size_t count);

/* Takes what a message of the running call says of its versions, which is fresher than the last poll. */
void spans_read_labels(struct sample *sample, const struct reply *reply);

/* The call has ended: shares its tokens among the versions that it ran on, each of which is a placement. */
void spans_share_out(struct sample *sample, uint64_t made_tokens);

/* Notes how far each call has come, when a sync freezes the engines. `arg` is the daemon, here and below. */
void spans_freeze(void *arg);

/* What the engine's frozen calls make from here on is of `version`. */
void spans_thaw(void *arg, const struct engine *engine, const char *version);
