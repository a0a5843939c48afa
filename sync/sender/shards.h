/* Writes a source out as safetensors shards and their index, holding only a small piece of it at a time. */
#pragma once

#include "sync/sender/settings.h"
#include "sync/sender/source.h"

/* The bytes that can be written into `folder` now. On tmpfs, that is also bounded by the host's free memory. */
uint64_t shards_room(const char *folder);

/* Writes into `folder`, which is empty. *digest becomes a hash of all names, shapes and data. */
bool shards_write(const char *folder, struct source *source, const struct sender_settings *settings,
                  struct caller *caller, uint64_t *digest, struct error *error);
