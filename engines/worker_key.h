/* The key with which one engine was registered. It goes to that engine alone, and is kept only in memory. */
#pragma once

#include "engines/fleet.h"

#define MAX_WORKER_KEY_BYTES 4096

/* Whether the text can go into a header as a key. */
bool worker_key_is_valid(struct str key);

/* NULL takes the key away. */
void worker_key_set(struct engine *engine, const char *key);

/* Overwrites the key wherever a reply shows it: anywhere in an error, and otherwise as a member named *api_key. */
void worker_key_hide(const struct engine *engine, int status, struct buf *body);

/* The header lines that go with every call to the engine. */
static inline struct str engine_headers(const struct engine *engine)
{
    return buf_str(engine->key ? &engine->keyed_headers : &engine->fleet->headers);
}
