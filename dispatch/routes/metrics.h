/* The histograms of /metrics. */
#pragma once

#include "dispatch/daemon.h"

/* Answers with `own`, which it takes over, and the series of the engines. */
void metrics_reply(struct daemon *daemon, struct http_exchange *exchange, struct buf own);

void histogram_add(struct histogram *histogram, double seconds);
