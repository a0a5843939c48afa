#include "dispatch/sorting.h"

#include "base/log.h"
#include "engines/fleet_state.h"
#include "engines/roster.h"
#include "engines/worker_key.h"

#define ELSEWHERE "it serves another model"

static bool has_other(const struct daemon *pool, const struct engine *engine, bool (*test)(const struct engine *))
{
    FOR_EACH_ENGINE (other, pool->fleet)
        if (other != engine && !other->retired && test(other))
            return true;
    return false;
}

static bool has_answered(const struct engine *engine)
{
    return engine->capabilities.kind || engine->pool;
}

static bool is_sorted(const struct engine *engine)
{
    return engine->sorted_as;
}

/* A sync reached it while its name was not known, as under a release that had no pools. */
static bool was_synced_unsorted(const struct engine *engine)
{
    return !engine->sorted_as && engine->fleet->weights->managed && engine->weights->version;
}

static bool is_about_to_name_pool(const struct engine *engine)
{
    return was_synced_unsorted(engine) && engine->health == HEALTH_DETECTING;
}

static bool holds_trained_weights(const struct fleet *fleet)
{
    return fleet->weights->managed && !fleet->weights->may_be_new_run;
}

/* A reload, or a restart from a later checkpoint, renames a model after a path. */
static bool keeps_its_pool(const struct engine *engine, const char *name)
{
    if (!engine->sorted_as)
        return was_synced_unsorted(engine);
    return strcmp(engine->sorted_as, name) == 0 ||
           (model_name_is_path(name) && (engine->capabilities.kind || holds_trained_weights(engine->fleet)));
}

static struct daemon *pool_called(const struct pools *pools, const char *name)
{
    struct daemon *found = NULL;
    FOR_EACH_POOL (pool, pools)
        if (model_names_have(&pool->fleet->names, str_from(name)) && (!found || strcmp(pool_name(pool), name) == 0))
            found = pool;
    return found;
}

static struct daemon *pool_of_kin(const struct pools *pools, const model_names *names)
{
    struct daemon *found = pool_called(pools, names->items[0]);
    FOR_EACH_POOL (pool, pools)
        if (!found && fleet_shares_name(pool->fleet, names))
            found = pool;
    FOR_EACH_POOL (pool, pools)
        if (!found && fleet_has_kindred_name(pool->fleet, names->items[0]))
            found = pool;
    return found;
}

static bool is_undeclared(const struct engine *engine)
{
    return !engine->pool;
}

/* An engine that names its pool must not take one with a version that it lacks, or with engines that may stay there. */
static bool may_claim(const struct daemon *pool, const struct engine *engine)
{
    if (pool->fleet->weights->managed)
        return engine->fleet == pool->fleet && was_synced_unsorted(engine);
    return !has_other(pool, engine, is_undeclared);
}

/* `claimant` is NULL, or an engine that names its pool. */
static struct daemon *unnamed_pool(struct pools *pools, const struct engine *claimant, struct error *error)
{
    FOR_EACH_POOL (pool, pools)
        if (!pool_name(pool) && (!claimant || may_claim(pool, claimant)))
            return pool;
    return pools->open(pools, error);
}

/* The only pool takes a new name if it has no version to lose and no other engine has answered, as in a new job. */
static bool may_be_renamed(const struct daemon *pool, const struct engine *engine)
{
    return pools_only(pool->pools) == pool && !pool->options.fleet.trained_model && !pool_has_been_updated(pool) &&
           !has_other(pool, engine, has_answered);
}

static void take_names(struct daemon *pool, const model_names *names)
{
    size_t before = pool->fleet->names.count;
    VEC_FOR_EACH (name, names)
        model_names_add(&pool->fleet->names, str_from(*name));
    if (pool->fleet->names.count != before)
        fleet_save(pool->fleet);
    pool->has_served = true;
}

static void leave(struct daemon *pool, struct engine *engine)
{
    engine->moved = true;
    mem_replace(&engine->sorted_as, NULL);
    fleet_retire(engine);
    if (!holds_trained_weights(pool->fleet) && !has_other(pool, engine, is_sorted))
        pool->has_served = false;
}

static struct engine *move(struct daemon *from, struct engine *engine, struct daemon *to, const char *name)
{
    log_info("%s serves the model %s", engine->url, pool_name(to));
    struct engine *moved = fleet_add(to->fleet, str_from(engine->entry));
    if (engine->key)
        worker_key_set(moved, engine->key);
    moved->source = engine->source;
    moved->draining = engine->draining;
    mem_replace(&moved->sorted_as, name);
    if (engine->weights->in_doubt) {
        weights_on_restored(moved, engine->weights);
        weights_on_admitted(moved);
    }
    fleet_save(to->fleet);
    leave(from, engine);
    pools_recount(from->pools);
    from->pools->regrouped = true;
    timer_soon(&from->pools->stir);
    return moved;
}

/* Returns NULL, with the reason in `error`, if the engine can have no pool just now. */
static struct daemon *choose(struct daemon *pool, const struct engine *engine, const model_names *names,
                             struct error *error)
{
    struct pools *pools = pool->pools;
    if (keeps_its_pool(engine, names->items[0]))
        return pool;
    struct daemon *kin = pool_of_kin(pools, names);
    if (kin)
        return kin;
    if (!pool_name(pool) && has_other(pool, engine, is_about_to_name_pool)) {
        error_set(error, "the engines that hold the fleet's version have yet to name their model");
        return NULL;
    }
    if (may_be_renamed(pool, engine)) {
        model_names_free(&pool->fleet->names);
        FOR_EACH_ENGINE (other, pool->fleet)
            mem_replace(&other->sorted_as, NULL);
    }
    return unnamed_pool(pools, NULL, error);
}

const char *sorting_on_described(struct daemon *pool, struct engine *engine)
{
    if (engine->moved)
        return ELSEWHERE;
    model_names names = {0};
    engine_model_names(engine, &names);
    struct daemon *home = pool;
    if (pool_sorts_engines(pool) && !engine->pool && names.count)
        home = choose(pool, engine, &names, &pool->sorting_problem);
    const char *name = names.count ? names.items[0] : "";
    if (home == pool) {
        take_names(pool, &names);
        mem_replace(&engine->sorted_as, name);
    } else if (home && !engine->retired) {
        take_names(home, &names);
        move(pool, engine, home, name);
    }
    model_names_free(&names);
    pools_recount(pool->pools);
    return home == pool ? NULL : home ? ELSEWHERE : pool->sorting_problem.text;
}

static struct daemon *declared_pool(struct pools *pools, const char *name, const struct engine *claimant,
                                    struct error *error)
{
    struct daemon *pool = NULL;
    FOR_EACH_POOL (other, pools) /* Two pools may list one name, as a policy and its frozen reference do. */
        if (pool_name(other) && strcmp(pool_name(other), name) == 0)
            pool = other;
    pool = pool ? pool : unnamed_pool(pools, claimant, error);
    if (pool) {
        model_names_add(&pool->fleet->names, str_from(name));
        pool->has_served = true;
    }
    return pool;
}

struct engine *sorting_on_added(struct daemon *pool, struct engine *engine)
{
    if (!engine->pool || !pool_sorts_engines(pool))
        return engine;
    struct error error;
    struct daemon *home = declared_pool(pool->pools, engine->pool, engine, &error);
    if (!home) {
        log_error("%s is left out: %s", engine->url, error.text);
        leave(pool, engine);
    } else if (home != pool) {
        return move(pool, engine, home, engine->pool);
    } else if (!engine->sorted_as) {
        engine->sorted_as = mem_strdup(engine->pool);
    }
    pools_recount(pool->pools);
    return engine;
}

bool sorting_on_start(struct pools *pools, struct error *error)
{
    struct daemon *first = pools->all[0];
    FOR_EACH_POOL (pool, pools) {
        FOR_EACH_ENGINE (engine, pool->fleet) {
            struct engine *twin =
                pool == first || engine->retired ? NULL : fleet_find(first->fleet, str_from(engine->url));
            if (twin)
                leave(first, twin);
        }
    }
    const char *trained = first->options.fleet.trained_model;
    if (trained && pool_sorts_engines(first) && !pool_called(pools, trained) &&
        !declared_pool(pools, trained, NULL, error))
        return false;
    FOR_EACH_POOL (pool, pools)
        FOR_EACH_ENGINE (engine, pool->fleet)
            if (!engine->retired)
                sorting_on_added(pool, engine);
    return true;
}
