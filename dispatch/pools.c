#include "dispatch/pools.h"

static bool is_reserved(const struct daemon *pool)
{
    const char *trained = pool->options.fleet.trained_model;
    return trained && model_names_have(&pool->fleet->names, str_from(trained));
}

bool pool_is_in_use(const struct daemon *pool)
{
    if (pool->has_served || is_reserved(pool))
        return true;
    FOR_EACH_ENGINE (engine, pool->fleet)
        if (engine->sorted_as && !engine->retired)
            return true;
    return false;
}

struct daemon *pools_only(const struct pools *pools)
{
    if (pools->count == 1)
        return pools->all[0];
    struct daemon *only = NULL;
    FOR_EACH_POOL (pool, pools) {
        if (!pool_is_in_use(pool))
            continue;
        if (only)
            return NULL;
        only = pool;
    }
    return only ? only : pools->all[0];
}

void pools_recount(const struct pools *pools)
{
    bool several = !pools_only(pools);
    FOR_EACH_POOL (pool, pools)
        pool->fleet->is_one_of_several = several;
}

static bool is_called(const struct daemon *pool, struct str name)
{
    return pool_name(pool) && str_is(name, pool_name(pool));
}

static bool is_also_called(const struct daemon *pool, struct str name)
{
    return model_names_have(&pool->fleet->names, name);
}

static bool has_adapter_or_new_name(const struct daemon *pool, struct str name)
{
    VEC_FOR_EACH (adapter, &pool->fleet->adapters.loaded)
        if (str_is(name, adapter->name))
            return true;
    FOR_EACH_ENGINE (engine, pool->fleet)
        if (!engine->retired && engine->prober.described && engine_lists(engine, name)) /* Otherwise it may yet move. */
            return true;
    return false;
}

/* SGLang takes MODEL:ADAPTER. */
static bool is_called_before_colon(const struct daemon *pool, struct str name)
{
    struct str model;
    return str_next(&name, ':', &model) && name.ptr && is_also_called(pool, model);
}

struct daemon *pools_find(const struct pools *pools, struct str name)
{
    static bool (*const tests[])(const struct daemon *, struct str) = {is_called, is_also_called,
                                                                       has_adapter_or_new_name, is_called_before_colon};
    struct daemon *found = NULL;
    for (size_t i = 0; !found && i < COUNT_OF(tests); i++)
        FOR_EACH_POOL (pool, pools)
            if (tests[i](pool, name) && pool_is_in_use(pool) && (!found || is_reserved(pool)))
                found = pool;
    return found;
}

struct daemon *pools_trained(const struct pools *pools)
{
    const char *named = pools->all[0]->options.fleet.trained_model;
    struct daemon *trained = pools_only(pools);
    if (trained)
        return trained;
    if (named)
        return pools_find(pools, str_from(named));
    FOR_EACH_POOL (pool, pools) {
        if (!pool->fleet->trained_alone || !pool_has_been_updated(pool) || !pool_is_in_use(pool))
            continue;
        if (trained)
            return NULL;
        trained = pool;
    }
    return trained;
}

struct daemon *pools_default(const struct pools *pools)
{
    struct daemon *chosen = pools_trained(pools);
    FOR_EACH_POOL (pool, pools)
        if (!chosen && pool_is_in_use(pool))
            chosen = pool;
    return chosen ? chosen : pools->all[0];
}

struct daemon *pools_with_engine(const struct pools *pools, struct str url)
{
    FOR_EACH_POOL (pool, pools)
        if (fleet_find(pool->fleet, url))
            return pool;
    return pools->all[0];
}

void pools_list_names(const struct pools *pools, struct buf *out)
{
    size_t start = out->len;
    FOR_EACH_POOL (pool, pools)
        if (pool_name(pool) && pool_is_in_use(pool))
            buf_printf(out, "%s%s", out->len > start ? ", " : "", pool_name(pool));
    if (out->len == start)
        buf_add_text(out, "none yet");
}

bool pools_await_engine(const struct pools *pools, uint64_t patience_ns, bool even_if_dead)
{
    const struct daemon *first = pools->all[0];
    if (!pool_sorts_engines(first) || first->stage != SERVING || (pools->count == 1 && first->fleet->engine_count < 2))
        return false;
    FOR_EACH_ENGINE (engine, first->fleet)
        if (!engine->sorted_as && !engine->retired && (even_if_dead || engine->health == HEALTH_DETECTING) &&
            clock_now() - engine->health_since_ns < patience_ns)
            return true;
    return false;
}

void pools_wait(struct pools *pools, struct pool_waiter *waiter, void (*retry)(struct pool_waiter *waiter))
{
    *waiter = (struct pool_waiter){.retry = retry, .waits = true};
    list_append(&pools->waiters, &waiter->link);
}

void pools_stop_waiting(struct pools *pools, struct pool_waiter *waiter)
{
    if (waiter->waits)
        list_remove(&pools->waiters, &waiter->link);
    waiter->waits = false;
}

void pools_retry_waiters(struct pools *pools)
{
    for (size_t left = pools->waiters.count; left && pools->waiters.count; left--) {
        struct pool_waiter *waiter = LIST_FIRST_OF(&pools->waiters, struct pool_waiter, link);
        pools_stop_waiting(pools, waiter);
        waiter->retry(waiter);
    }
}
