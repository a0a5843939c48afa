/*
 * What differs between kinds of engine. A kind has a folder, in which it fills in a struct engine_kind, and a line in
 * ENGINE_KINDS. The code outside those folders asks these tables, and never tests for one kind.
 * `tailgate doctor` needs nothing more, though cli/doctor/engines.c can be given advice on the kind's flags.
 */
#pragma once

#include "engines/call_sequence.h"
#include "engines/capabilities.h"
#include "engines/hindrances.h"
#include "engines/topology.h"
#include "protocol/body.h"

/* The kinds that a URL can name. Their signs are looked for in this order, so a sign that is common comes late. */
#define ENGINE_KINDS(X) \
    X(sglang)           \
    X(llama)            \
    X(vllm)             \
    X(generic)

#define DESCRIBE_TIMEOUTS \
    6                    /* A description may take so many probes' time, as an engine may list its packages for it. */
#define CALL_ID_BYTES 33 /* Ids are fixed in width, because an engine may abort by prefix. */

/* How a kind takes new weights. Any member may be NULL. */
struct sync_calls {
    /* These are the calls of each phase of a sync. */
    const struct admin_step *check;
    const struct admin_step *measure;                          /* Fills in its parallelism before a collective. */
    const struct admin_step *pause, *reload;                   /* `reload` is from disk. */
    const struct admin_step *const *native, *const *extension; /* These are indexed by enum collective_call. */
    const struct admin_step *flush, *verify;
    const struct admin_step *resume; /* Its first step undoes the pause, and can be sent whatever its `when` says. */

    const char *group_kind;     /* Engines that have the same one can share a collective. */
    const char *lost_join_text; /* This is a likely reason why a call to join a collective got no answer. */
    struct nccl_needs (*nccl_needs)(const struct engine *engine);
    const struct hindrance *(*hindrance)(const struct engine *engine, enum hindered what);
    const struct hindrance *behind_401, *behind_403; /* These say why it answers an admin call with that status. */

    /* Whether a reply with status 400 shows that a load failed before it wrote any weights. */
    bool (*failed_before_loading)(const struct engine *engine, struct str json);
    bool may_take_unique_id;       /* Some of its releases join a collective by NCCL's unique id. */
    bool limits_unpacked_dtypes;   /* It receives only some dtypes unless they are packed. */
    bool answers_before_receiving; /* It answers for a bucket once the broadcast is queued. */
    bool pauses_only_to_freeze;    /* An update waits for it to be idle, so only requests that stay need a pause. */
};

struct engine_kind {
    const char *name;
    uint32_t routes; /* This has a bit for each route that it serves. */

    /* It is recognised by the owner of its models in /v1/models, or else by a member of the answer to a GET. */
    const char *owned_by[2];
    const char *sign_route, *sign_member;

    const struct release_table *releases; /* This is NULL if its releases are not told apart. */
    const struct admin_step *describe;    /* These run at first contact, and after it has been dead. */
    const struct admin_step *poll;
    const struct sync_calls *sync;           /* This is NULL if it takes no weights. */
    const struct generation_api *generation; /* This is how it takes generation calls. It is never NULL. */
    bool is_unknown; /* Nothing is known of how it generates, so requests are passed to it whole. */

    const char *forwarded_metrics; /* The daemon's /metrics passes on its series that begin with this, if it is set. */

    /* Appends the flags with which it drafts from a request's own text, and returns a caveat or NULL. It may be NULL.
     */
    const char *(*suggest_speculation)(uint32_t can, uint32_t depth, uint32_t slots, struct buf *flags);

    /* Whether a reply with a status of success reports a failure. If this is NULL, {"success": false} does. */
    bool (*reports_failure)(struct str json);

    /* Rewrites a trainer's admin call for this kind's own routes. False if it has no counterpart. It may be NULL. */
    bool (*translate)(const struct engine *engine, struct str target, struct str body, const char *label,
                      struct admin_call *out);

    /* These are read through engines/stamp.h, which has defaults for those that are NULL. */
    const struct admin_step *label_step;
    struct str (*label_in)(const struct engine *engine, struct str json);
    const char *close_update_route;
    bool stamp_is_label;       /* Its stamp is a version that someone gave it, and not just a sign of a reload. */
    bool label_is_per_process; /* Each API process has a label, which only an update that it takes will change. */
    bool label_call_aborts;    /* A call that sets its label aborts every request, unless the call says otherwise. */

    const char *unload_adapter_route; /* If this is NULL, it is vLLM's. */

    bool usage_shows_progress; /* It has no token counter, but its KV usage is fine enough to rise as it generates. */
    bool updates_only_while_paused;
    bool aborts_in_batches; /* `abort` can add an id to a call that already names others. */
    void (*abort)(const struct engine *engine, enum route route, const char *call_id, struct admin_call *call);
    const char *paused_text; /* This says why it takes no requests when a probe finds it paused. */
};

#define DECLARE_KIND(name)                       \
    extern const struct engine_kind kind_##name; \
    extern const struct generation_api generation_##name;
ENGINE_KINDS(DECLARE_KIND)

/* Whether they take the same generation requests, and answer them in the same way. */
static inline bool engine_kinds_generate_alike(const struct engine_kind *a, const struct engine_kind *b)
{
    return a == b || (a && b && a->generation == b->generation);
}

/* The name of each kind, and NULL past the last. */
const char *engine_kind_name(int index);
const struct engine_kind *engine_kind_at(int index);

/* Finds the engine's kind, and reads its list of models. */
extern const struct admin_step identify_steps[];
