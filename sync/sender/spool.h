/*
 * Copies of the weights, for engines to reload. Each pair of sending host and daemon has a folder in the spool, which a
 * push locks, and each copy has a folder in that.
 *
 * A copy is named after its version and a hash of its contents. So the same push again has the same path, and other
 * weights under a version that is in use have another, which the daemon refuses.
 */
#pragma once

#include "sync/sender/session.h"
#include "sync/sender/source.h"

#define SPOOL_DEFAULT "/dev/shm"

/* All zeros is one that holds nothing. */
struct spool {
    char *home; /* absolute */
    int lock_fd;
    char *copy;   /* the path of this push's copy */
    bool existed; /* That copy was there before this push. */
};

/* Copies `source`, having first removed every copy that the fleet's `current_version` does not use. */
bool spool_fill(struct spool *spool, struct source *source, struct session *session, const char *current_version,
                struct error *error);

/* Keeps only the new copy after a commit, and removes it if the sync touched nothing. Otherwise both copies stay. */
void spool_close(struct spool *spool, const struct session *session);

/* The bytes that can be written into `folder` now. On tmpfs, that is also bounded by the host's free memory. */
uint64_t shards_room(const char *folder);

/* Writes shards and their index into `folder`, which is empty. *digest becomes a hash of all names, shapes and data. */
bool shards_write(const char *folder, struct source *source, const struct sender_settings *settings,
                  struct caller *caller, uint64_t *digest, struct error *error);
