/* Decides for each engine whether weights reach it as files or by NCCL, and carries a push out. */
#pragma once

#include "sync/sender/broadcast.h"

/* Whether the settings leave any engine to NCCL. Then the broadcaster's GPU must be open before transport_push(). */
bool transport_needs_gpu(const struct sender_settings *settings);

/* Runs off the caller's thread. Returns whether our part went well; a cause on our side is in the session's error. */
bool transport_push(struct session *session, struct broadcaster *broadcaster);
