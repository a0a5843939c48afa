/* A blocking GET from the daemon, for the commands that are its clients. */
#pragma once

#include "cli/config.h"

enum fetch_result { FETCH_OK, FETCH_NO_DAEMON, FETCH_FAILED };

/* Given the body as it arrives. Returning false, with the error set, stops the fetch. */
typedef bool fetch_sink_fn(void *arg, struct str data, struct error *error);

/* A sink that appends the data to `body`, a struct buf. */
bool fetch_gather(void *body, struct str data, struct error *error);

/* `timeout_ns` is 0 for none. */
enum fetch_result fetch(const struct config *config, struct str target, uint64_t timeout_ns, fetch_sink_fn *sink,
                        void *arg, struct error *error);

static inline const char *config_url(const struct config *config)
{
    return config->url ? config->url : DEFAULT_URL;
}
