/*
 * The LoRA adapters that a trainer has loaded into the fleet, and the copies of them that each engine holds.
 *
 * This is apart from the base weights, which weights.h tracks. An engine serves only while it holds the latest load of
 * every adapter, and adapter_supply.h gives it those that it lacks.
 */
#pragma once

#include "base/map.h"
#include "base/vec.h"
#include "engines/admin_call.h"

#define UNKNOWN_LOAD 0 /* This is the serial of a copy that may be of any load, or may not be there. */

struct adapter {
    char *name;
    char *route, *body;  /* This call loads it. Both are NULL if it was loaded around tailgate, and is leaving. */
    char *authorization; /* The trainer's key for the engines, or NULL. It is never saved. */
    uint64_t serial;     /* Each load has its own. */

    /* It has been unloaded, and stays for the requests that came before `leaving_ns`. That is 0 otherwise. */
    uint64_t leaving_ns, leave_by_ns;
    bool may_have_unqueued; /* Some requests had yet to be queued, so `leaving_ns` moves on until they are. */
    bool has_caller;        /* The trainer's unload is still waiting, and will pass itself on. */
};

struct fleet_adapters {
    VEC(struct adapter) loaded;
    struct map unloaded; /* It has the hash of each name that has been unloaded. */
    uint64_t last_serial;
    char *changing;      /* A trainer's call for this adapter is out, so nothing is supplied. */
    bool may_be_new_run; /* They were saved by a clean stop, and no engine has borne them out yet. */
};

struct adapter_copy {
    char *name;
    uint64_t serial;
    bool unlisted; /* The engine does not list it, so it has probably restarted. */
};

struct engine_adapters {
    VEC(struct adapter_copy) copies;
    char *problem;   /* This says which adapter it lacks. It is NULL if the engine may serve. */
    bool unverified; /* It may have restarted, so it rests until its list of models has been read. */

    /* These belong to adapter_supply.c. */
    enum { SUPPLY_IDLE, SUPPLY_LISTING, SUPPLY_UNLOADING, SUPPLY_LOADING, SUPPLY_LABELLING } supply;
    struct admin_call call;
    char *subject, *authorization; /* The call is about this adapter, and carries this key. */
    uint64_t subject_serial;
    char *failure; /* This says why the last call failed. */
    struct timer timer;
    uint64_t backoff_ns;
    bool settled;       /* There is nothing to do until something changes. */
    bool awaited;       /* A trainer's load waits for it, so it is supplied even while it is paused or updating. */
    bool label_refused; /* It has no route for labels. */
};

/* Each is NULL if there is none of that name. The pointer is valid until the next is added or removed. */
struct adapter *adapter_find(const struct fleet *fleet, const char *name);
struct adapter_copy *adapter_copy_find(const struct engine *engine, const char *name);

/* Whether an adapter of this name is loaded, or ever has been. */
bool adapter_name_is_used(const struct fleet *fleet, const char *name);

/* These three change the fleet's adapters, and adapters_judge_all() must follow. The first copies what it is given. */
struct adapter *adapter_put(struct fleet *fleet, const char *name, struct str route, struct str body,
                            struct str authorization);
void adapter_remove(struct fleet *fleet, const char *name);
void adapters_forget(struct fleet *fleet);

/* These two change an engine's copies, and adapters_judge() must follow. */
void adapter_copy_put(struct engine *engine, const char *name, uint64_t serial);
void adapter_copy_remove(struct engine *engine, const char *name);

/* The first adapter of which the engine lacks the latest load, or NULL. */
const struct adapter *adapter_lacked_by(const struct engine *engine);

/* These set `problem`, and tell the scheduler. */
void adapters_judge(struct engine *engine);
void adapters_judge_all(struct fleet *fleet);

/* For /v1/models: whether an engine's entry with this id is out of date, and the entries that are current. */
bool adapters_supersede_model(const struct fleet *fleet, struct str quoted_id);
void adapters_put_models(const struct fleet *fleet, struct buf *json);

/* These add members to the state file's object for the fleet, or for an engine, and read them back. */
void adapters_save(const struct fleet *fleet, struct buf *json);
void adapters_save_copies(const struct engine *engine, struct buf *json);
void adapters_restore(struct fleet *fleet, struct str saved, bool stopped_cleanly);
void adapters_restore_copies(struct engine *engine, struct str saved);

void adapters_free(struct fleet_adapters *adapters);
void adapter_copies_free(struct engine_adapters *adapters);
