/* A request is what a client asked for. It has one sample, or one for each choice if it is split. */
#pragma once

#include "dispatch/request/sample.h"
#include "dispatch/state.h"

/* What a client tells the scheduler about a request. */
struct hints {
    char *wave, *group;
    bool group_recurs; /* The group comes again in later epochs, under the same name. */
    uint32_t predicted_tokens, exact_tokens;
    uint32_t apparent_limit; /* The scheduler takes this for the limit, where the body's own gives the length away. */
    struct str exact_list;   /* This JSON array, with an entry for each sample, overrides `exact_tokens`. */
};

struct request {
    /* The route that read the request sets these. */
    struct daemon *daemon;
    const struct http_message *message; /* Its headers are passed on to the engines. */
    struct str target;
    struct body body;
    void (*deliver)(struct sample *sample, const struct delivery *delivery);
    void (*frame)(struct sample *sample, struct str frame);   /* It takes one frame of a stream. */
    bool (*flush)(struct sample *sample, struct str headers); /* It sends them; false if the client is behind. */

    struct link link;
    char id[CALL_ID_BYTES];
    struct sample *samples;
    uint32_t sample_count, live;
    uint32_t ended_before; /* All samples before this index have ended. */
    struct list unread;    /* These calls are not being read, since the client is behind. */
    uint32_t choices_per_prompt;
    bool split, length_is_forced, has_client_id, has_queue_timeout;
    char *version; /* This version made the first tokens that any sample of a split request gave. */
};

/* Reads the X-Tailgate headers. The names in `hints` are for free(), even on failure. */
bool request_read_hints(const struct http_message *message, struct hints *hints, struct error *error);

/* The error names the header that the policy needs and the request lacks. */
bool request_check_hints(const struct policy *policy, const struct hints *hints, struct error *error);

/* Whether this can be the name of a wave or a group. */
bool request_check_name(struct str name);

/* About how much memory a sample takes while it has no output, and a group of them besides. */
#define SAMPLE_BYTES (sizeof(struct sample) + 4 * sizeof(struct placement) + 96)
#define GROUP_BYTES (sizeof(struct group) + 768)

/* The memory that request_submit() will take, beyond that for one sample, if it is given no copies. */
uint64_t request_split_bytes(const struct request *request);

/* Queues its samples. `copies` is 0, or the number of samples to draw for a body with one prompt and no `n`. */
void request_submit(struct request *request, const struct hints *hints, uint32_t copies);

/* Ends the samples that are left, without delivering them, and frees all that request_submit() made. */
void request_release(struct request *request);

struct sample *request_first_live(struct request *request);
