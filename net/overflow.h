/*
 * Connections beyond those that we have descriptors for. Left in the listener's backlog, they would block an admin call
 * behind them, which may be the very one that they are waiting for. So each is accepted and looked at. Those for bulk
 * work are parked in the kernel, by being sent over a socket of our own, where they take no descriptor.
 */
#pragma once

#include "net/loop.h"

struct overflow;

struct overflow_events {
    void (*urgent)(void *arg, int fd); /* The connection is not for bulk work, so serve it now. */
    void (*has_room)(void *arg);       /* overflow_add() can take a socket again. */
};

struct overflow *overflow_new(struct event_base *base, const struct overflow_events *events, void *arg);

/* Closes the sockets that it holds. */
void overflow_free(struct overflow *overflow);

/* Takes over the socket. False if it can take no more for now. */
bool overflow_add(struct overflow *overflow, int fd);

/* Call this now and then, since connections that were parked before they had sent anything may have by now. */
void overflow_look_again(struct overflow *overflow);

/* The socket that has waited longest, or -1. */
int overflow_take(struct overflow *overflow);
size_t overflow_count(const struct overflow *overflow);
