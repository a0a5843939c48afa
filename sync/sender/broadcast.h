/* A sync by NCCL. A build without the CUDA and NCCL headers has gpu_absent.c instead. */
#pragma once

#include "sync/sender/gpu.h"
#include "sync/sender/session.h"
#include "sync/sender/source.h"
#include "sync/sender/tcpstore.h"

/* What lasts from one push to the next. All zeros is a new one. */
struct broadcaster {
    struct gpu *gpu; /* The owner opens it. */
    struct nccl_group *groups[RECEIVER_KINDS];
    bool standing[RECEIVER_KINDS]; /* The engines keep that group too. */
    int wake_fd;
    bool has_wake_fd;
    bool stuck; /* an abort never returned, so the GPU may never be idle again */
};

/*
 * Asks for the sync that the daemon's `plan` describes, and sees it through. `request` holds the fields that are not
 * about NCCL; it is freed. Fails, with the session's error, unless this side did its whole part.
 */
bool broadcast_run(struct broadcaster *broadcaster, struct session *session, struct source *source, struct str plan,
                   struct buf *request);

/* Tears down the groups that were kept. */
void broadcast_close(struct broadcaster *broadcaster, const struct sender_settings *settings);
