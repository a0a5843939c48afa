/* Checks a request's token and method, and hands it to a generation route, to a table's entry, or to sync/trainer/. */
#pragma once

#include "net/http_server.h"

/* This is the server's route function. `arg` is the daemon. */
void router_take(void *arg, struct http_exchange *exchange);
