/* Hosts a TCPStore that holds a group's NCCL id, on a thread of its own. */
#pragma once

#include "net/url.h"

enum receiver_kind { RECEIVER_VLLM, RECEIVER_SGLANG, RECEIVER_KINDS };

struct tcpstore;

/*
 * Listens on `at->host` only, and writes the port to `at`. The kernel picks it and the socket stays open, so two
 * senders on one host cannot collide. `id` lies where that kind of engine looks for it.
 */
struct tcpstore *tcpstore_start(struct endpoint *at, enum receiver_kind kind, const char *group, struct str id,
                                struct error *error);
void tcpstore_stop(struct tcpstore *store);
