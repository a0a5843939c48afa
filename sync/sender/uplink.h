/* One HTTP exchange with the daemon. Everything blocks, up to a deadline. */
#pragma once

#include "net/http_reader.h"
#include "sync/sender/settings.h"

#include <stdatomic.h>

#define UPLINK_TIMEOUT_NS (30 * SECOND)

struct uplink {
    const struct sender_settings *settings;
    const atomic_bool *cancelled; /* optional: ends any wait */
    uint64_t timeout_ns;          /* the longest silence */

    bool asked; /* the daemon may have got the request, and has not refused it */
    bool connected, ended;
    int fd;
    uint64_t heard_ns;
    struct http_reader reader; /* the body gathers in reader.message.body, and the owner may take from its front */
};

/* Sends a POST, or a GET if `body` is absent, and awaits the head. A status but 200 fails with the daemon's words. */
bool uplink_open(struct uplink *uplink, const char *route, struct str body, struct error *error);

/* Waits a moment, or until `wake_fd` is readable (-1 for none), and takes what has come. */
bool uplink_receive(struct uplink *uplink, int wake_fd, struct error *error);
void uplink_close(struct uplink *uplink);

/* A whole exchange. It closes and frees `body`, an open JSON object. The reply replaces `reply`. Either may be NULL. */
bool uplink_call(struct uplink uplink, const char *route, struct buf *body, struct buf *reply, struct error *error);
