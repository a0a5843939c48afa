/* Fetches the engines' own series when /metrics is read, and gives each replica an `engine` label of its own. */
#pragma once

#include "dispatch/state.h"

/* Answers with `own`, which it takes over, and the series of the engines. */
void engine_metrics_reply(struct daemon *daemon, struct http_exchange *exchange, struct buf own);
