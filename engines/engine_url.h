/* One entry of TAILGATE_ENGINES: a URL, and in its query what should not be left to detection. */
#pragma once

#include "engines/kind.h"

#define MAX_RANKS 1024

/* The options are NULL, 0 or absent unless they are given. */
struct engine_url {
    struct http_url http;
    const struct engine_kind *kind;
    uint32_t slots, ranks, kv_tokens, gpus, dp_rank;
    bool has_dp_rank;
    struct str model, deployment, pool; /* These are still percent-encoded. */
};

/* Takes the next entry off a list that commas or spaces separate. *rest comes from str_from(). */
bool engine_urls_next(struct str *rest, struct str *entry);
bool engine_url_parse(struct str entry, struct engine_url *url, struct error *error);

/* The URL without its query, which names the engine. The caller frees it. */
char *engine_url_name(const struct engine_url *url);

/* Checks that every entry parses, and that none is there twice. */
bool engine_urls_check(const char *list, struct error *error);
