/*
 * A request is what a client asked for. It has one sample, or one for each choice if it is split. If the memory budget
 * cannot hold them all, it has fewer slots than samples, and a sample that ends hands its slot to the next.
 */
#pragma once

#include "dispatch/request/hints.h"
#include "dispatch/request/sample.h"
#include "dispatch/state.h"

typedef VEC(struct version_span) version_spans;

struct request {
    /* The route that read the request sets these. */
    struct daemon *daemon;
    const struct http_message *message; /* Its headers are passed on to the engines. */
    const char *path;                   /* It is static. */
    struct str target;
    struct body body;
    void (*deliver)(struct sample *sample, const struct delivery *delivery);
    void (*frame)(struct sample *sample, struct str frame);   /* It takes one frame of a stream. */
    bool (*flush)(struct sample *sample, struct str headers); /* It sends them; false if the client is behind. */
    void (*answer_early)(struct sample *sample, const struct delivery *delivery); /* A background response goes on. */
    struct ticket ticket; /* It is that of the next sample. A route sets it only for a request that arrived earlier. */

    struct link link;
    char id[CALL_ID_BYTES];
    uint64_t arrived_ns;
    struct sample *samples;
    uint32_t sample_count;       /* It has so many slots. */
    uint32_t live;               /* So many samples have not ended, with those that have no slot yet. */
    struct feed *feed;           /* It makes the samples that have no slot yet, and is NULL if there are none. */
    version_spans retired_spans; /* These own their versions. */
    uint32_t ended_before;       /* No slot before this one will be used again. */
    struct list unread;          /* These calls are not being read, since the client is behind. */
    const struct engine *owner;  /* Only this engine can run it, if it is set. It is then in the daemon's `bound`. */
    struct link bound_link;
    uint64_t chain; /* This stands for the name of its episode, if it is a response whose client gave none. */
    uint32_t choices_per_prompt;
    bool split, length_is_forced, has_client_id, has_queue_timeout;
    bool aborts_unfed;    /* A trainer has aborted whatever came with it and has no slot yet. */
    char *version;        /* This version made the first tokens that any sample of a split request gave. */
    struct str lora_path; /* adapter_users.c keeps this member of the body here, once it has looked for it. */
    char *session;        /* This is the client's name for its episode, or NULL. */
    bool withdrawn;       /* It is being moved to another pool, which will record it. */
};

/* About how much memory a sample takes while it has no output, and a group of them besides. */
#define SAMPLE_BYTES (sizeof(struct sample) + 4 * sizeof(struct placement) + 96)
#define GROUP_BYTES (sizeof(struct group) + 768)

#define LEAST_SLOTS 2 /* With one, its group would seem to be over after each sample. */

/* How many slots a request with so many samples gets, if it comes with `all_samples` in all. */
uint32_t request_slots(uint32_t samples, uint64_t all_samples);

/* The memory that request_submit() will take, beyond that for one sample, if it is given no copies. */
uint64_t request_split_bytes(const struct request *request);

/*
 * Queues its samples. `copies` is 0, or the number of samples to draw for a body with one prompt and no `n`, which
 * then get so many `slots`. The hints are borrowed until the request is released.
 */
void request_submit(struct request *request, const struct hints *hints, uint32_t copies, uint32_t slots);

/* The sample in `slot` has ended, and the request has a feed. Moves it to *ended, for sample_free(), and adds the next.
 */
void request_reuse_slot(struct sample *slot, struct sample *ended);

/* Samples that have no slot yet will be aborted when they get one: all, or only if a sync would wait for them. */
void request_abort_unfed(struct request *request, bool only_holdouts);

/* Ends the samples that are left, without delivering them, and frees all that request_submit() made. */
void request_release(struct request *request);

struct sample *request_first_live(struct request *request);
