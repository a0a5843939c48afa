/* Fetches the engines' own series when /metrics or /engine_metrics is read, and labels them by replica or worker. */
#pragma once

#include "dispatch/state.h"

/* Answers with `own`, which it takes over, and the series of the engines. */
void engine_metrics_reply(struct daemon *daemon, struct http_exchange *exchange, struct buf own);

/* GET /engine_metrics, as SGLang's router has it: every series of every engine, with its URL as `worker_addr`. */
void engine_metrics_route(struct daemon *daemon, struct http_exchange *exchange);
