/*
 * The server's side of torch's TCPStore protocol, over bytes. No I/O.
 *
 * A request is an opcode and its fields, with no outer length, and replies are untagged. Integers are in the host's
 * order. A blob is a 64-bit length and the bytes.
 */
#pragma once

#include "base/buf.h"
#include "base/vec.h"

/* Bounds the whole table, and so any one request. */
#define TCPSTORE_MAX_BYTES (4 * MIB)

/* All zeros is an empty table. */
struct tcpstore_table {
    VEC(struct tcpstore_entry) entries;
    size_t bytes;
};

/* Sets a key that no client can change. vLLM's workers unpickle what they find. */
void tcpstore_table_seal(struct tcpstore_table *table, struct str key, struct str value);
void tcpstore_table_free(struct tcpstore_table *table);

/* All zeros is a new connection. The owner adds to `in` and takes from `out`. */
struct tcpstore_session {
    struct buf in, out;
    bool validated;
    struct buf awaited; /* the keys of a WAIT that is not yet answered, as they came */
    int64_t barrier;    /* if not 0, the one key must also count this high */
};

/*
 * Answers every whole request in `in`, and a WAIT whose keys have come since. So when one session has been served,
 * serve the others. False if the connection must be closed.
 */
bool tcpstore_serve(struct tcpstore_table *table, struct tcpstore_session *session);
void tcpstore_session_free(struct tcpstore_session *session);
