/* A script is a list of admin calls to one engine, made one after another. Probes and syncs are both written as such.
 */
#pragma once

#include "base/json/json.h"
#include "engines/sync_task.h"
#include "net/http_client.h"

struct engine;

struct admin_message {
    struct buf target;
    struct buf body; /* a call with a body is a POST */
};

enum step_verdict { STEP_NEXT, STEP_AGAIN, STEP_FAILED };

/* What a step's functions are given. */
struct step_context {
    struct engine *engine;
    const struct admin_step *step;
    const struct sync_task *task; /* NULL in a probe */
    int status;                   /* from here on, of the reply */
    struct str body, json;        /* `json` is absent if the body is not JSON */
    struct error *error;
};

/* What a step's `work` is given. These are copies, since the loop may change or free the originals meanwhile. */
struct step_files {
    char *path;       /* the order's */
    char *model_file; /* the engine's */
    bool is_local;    /* The engine is on this host. */
};

/* When a sync sends a call again, after a wait. One that did not go out at all is always tried again. */
enum resend {
    RESEND_FREELY,
    RESEND_IF_BUSY, /* only after 429 or 503: one that got no answer may still be running */
    RESEND_NEVER,   /* its peers in a collective would not know */
};

/* A step is a call or, if it has `work`, something local. A list ends with a step of zeros. */
struct admin_step {
    const char *target, *body;
    bool (*ask)(const struct step_context *context,
                struct admin_message *call); /* adds to those; false skips the step */
    enum step_verdict (*read)(const struct step_context *context);
    bool (*work)(const struct step_files *files, struct error *error); /* runs on a worker, and only in a sync */

    int tag; /* for its functions */
    enum resend resend;
    bool any_status; /* `read` sees failures too */
    bool optional;   /* any refusal is passed over. In a probe, a route that is missing is not asked again */
};

/* A list of steps, where an expression is wanted. */
#define STEPS(...) ((const struct admin_step[]){__VA_ARGS__, {0}})

enum sequence_outcome {
    SEQUENCE_DONE,
    SEQUENCE_REFUSED,     /* the engine answered, and said no */
    SEQUENCE_PORT_CLOSED, /* in these three, as in http_outcome, the last call was not sent */
    SEQUENCE_UNREACHABLE,
    SEQUENCE_STARVED,
    SEQUENCE_LOST, /* it was sent, and its fate is unknown */
};

typedef void sequence_done_fn(void *arg, enum sequence_outcome outcome, const char *problem);

struct call_sequence {
    struct engine *engine;
    const struct admin_step *steps, *step; /* `step` is NULL unless it is running */
    const struct sync_task *task;
    uint64_t deadline_ns;
    uint32_t *missing; /* a bit for each optional step; may be NULL */
    sequence_done_fn *done;
    void *arg;

    struct http_call *call;
    struct sequence_job *job; /* while the worker has a step */
    struct admin_message request;
    struct timer timer;
    uint32_t resent;
    bool retried;
    bool unanswered;  /* a call has gone out, and may yet take effect */
    bool broke;       /* a connection did, as when the engine dies */
    bool passed_over; /* an optional step failed in a way that may not last */
    struct error error;
};

void sequence_init(struct call_sequence *sequence, struct engine *engine);

/* Stops the one that is running, so that it may be freed. A `work` that has begun runs to its end, unheard. */
void sequence_stop(struct call_sequence *sequence);

/* `steps` may be NULL. `done` is called later, from the loop. */
void sequence_run(struct call_sequence *sequence, const struct admin_step *steps, const struct sync_task *task,
                  uint32_t *missing, uint64_t timeout_ns, sequence_done_fn *done, void *arg);

/* For a `read`: fails with the reply as the cause. */
enum step_verdict step_refused(const struct step_context *context);

/* A `read` for replies of the form {"success": true}. One that does not say counts as success. */
enum step_verdict step_read_success(const struct step_context *context);

/* The same with `any_status`, for a route that some releases lack. */
enum step_verdict step_read_if_present(const struct step_context *context);

/* Each of these is an `ask`. A pause that someone else made is theirs to end. */
bool step_if_to_pause(const struct step_context *context, struct admin_message *call);
bool step_if_paused_by_us(const struct step_context *context, struct admin_message *call);
bool step_if_perhaps_left_paused(const struct step_context *context, struct admin_message *call);
bool step_if_was_in_doubt(const struct step_context *context, struct admin_message *call);
bool step_if_in_a_group(const struct step_context *context, struct admin_message *call);
