/* One engine URL: what it is, how it is, which weights it holds, and the replicas (data-parallel ranks) behind it. */
#pragma once

#include "base/list.h"
#include "engines/capabilities.h"
#include "engines/engine_url.h"
#include "engines/topology.h"
#include "engines/weights.h"
#include "scheduler/sched.h"

#define DEFAULT_SLOTS 256
#define ENGINE_FIRST_LABEL "default" /* what vLLM and SGLang report until they are given a version */

/* What detection finds. Counts are for each rank, and 0 where the engine does not say. */
struct capabilities {
    const struct engine_kind *kind;
    char release[RELEASE_BYTES];     /* as the engine spells it; empty if it does not say */
    uint32_t can;                    /* bits of enum capability, once capabilities_settle() has run */
    uint32_t shown_to, shown_not_to; /* the capabilities in which the engine's own answers overrule the table */
    uint32_t api_processes;          /* that share its port */
    uint32_t ranks, first_rank_label, slots;
    uint64_t kv_tokens;
    uint32_t context_tokens, default_max_tokens;
    bool default_limit_unknown, streams_deltas, router;
    bool dev_mode;           /* vLLM serves its routes for pauses and updates */
    bool speculates;         /* a step may make several tokens */
    bool takes_global_ranks; /* a request names its rank within the deployment, and not among those behind this URL */
    bool config_withheld;    /* The page that gives its flags exists, and was refused. */
    bool has_lora;           /* vLLM was started with --enable-lora. */
    bool has_own_draft;      /* SGLang speculates with another model than the one that it serves. */
    enum { KEY_UNTOLD, KEY_UNSET, KEY_SET } admin_key; /* This is what it says of its admin key. */
    /* This is what came of a harmless admin call. An engine that is locked has no key, and takes no such call from
     * anyone. */
    enum { ADMIN_UNTRIED, ADMIN_OPEN, ADMIN_LOCKED, ADMIN_OTHER_KEY, ADMIN_MISSING } admin;
    const char *uncuttable; /* why its own settings rule out cutting, or NULL */
    struct parallelism parallelism;
};

/* What one poll finds. */
struct poll_result {
    bool paused, asleep;
    bool denies_sleep;       /* It says that it is awake. Its metrics miss a sleep that was ended by a resume. */
    char stamp[STAMP_BYTES]; /* something that changes when its weights do; empty if it has none */
};

enum health { HEALTH_DETECTING, HEALTH_ALIVE, HEALTH_PAUSED, HEALTH_ASLEEP, HEALTH_DEAD };

struct rank_state {
    struct engine *engine;
    uint32_t index;
    char *name; /* the URL, and "#rank" if there are several */
    struct replica *replica;
    struct replica_sample sample; /* being gathered */
    uint64_t backoff_ns;          /* after back-pressure; 0 otherwise */
    uint64_t served_ns;
    bool step_due;     /* the tracer's */
    struct timer rest; /* set while it takes nothing new */
};

struct engine {
    struct fleet *fleet;
    char *url;
    char *entry; /* the URL as it was given, with its options */
    struct engine_url given;
    char *deployment; /* if its URL names one */
    enum {
        ENGINE_CONFIGURED,
        ENGINE_ADDED,
        ENGINE_RECALLED,
        ENGINE_DISCOVERED
    } source;      /* recalled: added before a clean stop */
    bool draining; /* an operator has taken it out of routing */
    bool retired;  /* it leaves the fleet once its calls have ended */
    struct http_origin *origin;
    struct dynamo_worker *worker; /* NULL unless it was discovered */
    struct rank_state **ranks;    /* at least facts.ranks */
    uint32_t rank_count;

    struct capabilities capabilities, found; /* in force, and being gathered */
    struct poll_result seen;
    struct buf models;                /* its answer to /v1/models */
    char *model, *model_file, *build; /* llama-server's */
    bool is_local;

    enum health health;
    uint64_t health_since_ns;
    char *problem;
    bool suspect; /* a connection broke: it takes nothing until a probe succeeds */
    uint64_t heard_ns, cancelled_ns;

    struct weights *weights;

    struct prober {
        struct call_sequence sequence;
        struct timer timer;
        uint64_t began_ns, due_ns;
        uint64_t for_deadline_ns; /* that the running probe serves; 0 if it is an extra one */
        uint32_t missing_routes, misses, skipped, prompt_closes;
        bool described, evicted, staggered;
        bool answered; /* the last probe went through */
        struct list waiters;
    } prober;
    struct list errands;
    struct {
        struct admin_message gathered; /* names the calls that are about to be aborted together */
        struct timer timer;
        uint64_t distrusted_until_ns;
    } aborts;
    uint32_t refs; /* syncs and the like that hold it: it stays in the fleet until there are none */
};

static inline bool engine_can(const struct engine *engine, enum capability capability)
{
    return engine->capabilities.can & capability;
}

/* Whoever keeps a pointer to an engine holds a reference. An engine that is removed stays until the last has gone. */
static inline struct engine *engine_ref(struct engine *engine)
{
    engine->refs++;
    return engine;
}

static inline void engine_unref(struct engine *engine)
{
    engine->refs--;
}

/* `entry` has been checked. */
struct engine *engine_new(struct fleet *fleet, struct str entry);
void engine_free(struct engine *engine);

/* Takes new options for the same URL. They are in force from the next probe. */
void engine_configure(struct engine *engine, struct str entry);

/* Where its generations go. Admin calls go to `origin`. */
struct http_origin *engine_generation_origin(const struct engine *engine);

uint32_t engine_in_flight(const struct engine *engine);

/* "ready", "busy", "detecting", "paused", "asleep", "dead", "fenced", "updating" or "draining". */
const char *rank_state_name(const struct rank_state *rank);

/* Why it takes no requests; NULL if it does. */
const char *engine_problem(const struct engine *engine);

/* Tells the scheduler how the engine's replicas now stand. Call it after changing any of the above. */
void engine_publish(struct engine *engine);

/* Puts `found` in force. */
void engine_adopt_capabilities(struct engine *engine);

/* A label or a number, made fit for a header. */
void stamp_from_json(struct str value, char stamp[STAMP_BYTES]);

/* For the kinds' steps. Each takes JSON. */
void engine_see_release(struct engine *engine, struct str release);
void engine_set_models(struct engine *engine, struct str models);
void engine_see_stamp(struct engine *engine, struct str stamp);

/* All but the body's pointer, and the limits. */
struct http_request engine_admin_request(const struct engine *engine, const struct admin_message *call);

/* The replica said 429 or 503, or could not be called just now: rest it, for longer each time. */
void rank_push_back(struct rank_state *rank, uint64_t retry_after_ns);

/* It has finished a call. */
void rank_served(struct rank_state *rank);
