/* GET /v1/models: the models that the engines listed when they were detected, each once, and the adapters. */
#include "base/hash.h"
#include "base/json/write.h"
#include "dispatch/routes/route.h"

#include <stdlib.h>

#define DETECTION_WAIT_NS (10 * SECOND)
#define RETRY_NS (10 * MILLISECOND)

/* Returns false, with nothing sent, if no model is known. */
static bool reply_with_models(const struct pools *pools, struct http_exchange *exchange)
{
    struct buf json = {0};
    struct map seen = {0};
    buf_add_text(&json, "{\"object\":\"list\",\"data\":[");
    FOR_EACH_POOL (pool, pools) {
        const struct fleet *fleet = pool->fleet;
        FOR_EACH_ENGINE (engine, fleet) {
            struct str models = json_get(buf_str(&engine->models), "data");
            for (struct str rest = json_elements(models), model; json_next(&rest, NULL, &model);) {
                uint64_t key = hash_str(json_get(model, "id"), 0);
                if (!map_get(&seen, key) && !adapters_supersede_model(fleet, json_get(model, "id")))
                    json_put_raw(&json, NULL, model);
                map_put(&seen, key, &seen);
            }
        }
        adapters_put_models(fleet, &json);
    }
    buf_add_text(&json, "]}");
    bool known = seen.count > 0;
    if (known)
        http_reply_json(exchange, 200, &json);
    buf_free(&json);
    map_free(&seen);
    return known;
}

/* A trainer asks as soon as /health answers, which can be before any engine has. */
struct early_caller {
    const struct pools *pools;
    struct http_exchange *exchange;
    struct timer timer;
    uint64_t deadline_ns;
};

static void caller_free(void *arg)
{
    struct early_caller *caller = arg;
    timer_stop(&caller->timer);
    free(caller);
}

static void try_again(void *arg)
{
    struct early_caller *caller = arg;
    const struct fleet *fleet = caller->pools->all[0]->fleet;
    bool detecting = fleet->discovery && !fleet->options.discovery->has_listed(fleet);
    FOR_EACH_POOL (pool, caller->pools)
        FOR_EACH_ENGINE (engine, pool->fleet)
            detecting |= engine->health == HEALTH_DETECTING;
    if (pools_await_engine(caller->pools, SECOND, false) && clock_now() < caller->deadline_ns) {
        timer_after(&caller->timer, RETRY_NS);
        return;
    }
    if (!reply_with_models(caller->pools, caller->exchange)) {
        if (detecting && clock_now() < caller->deadline_ns) {
            timer_after(&caller->timer, RETRY_NS);
            return;
        }
        http_reply_error(caller->exchange, 503, "no_models",
                         "no engine has listed its models yet; see /tailgate/v1/status");
    }
    caller_free(caller);
}

static void models_route(struct daemon *daemon, struct http_exchange *exchange)
{
    static const struct http_handler handler = {.gone = caller_free};
    struct early_caller *caller = mem_zalloc(sizeof *caller);
    *caller = (struct early_caller){daemon->pools, exchange, .deadline_ns = clock_now() + DETECTION_WAIT_NS};
    timer_init(&caller->timer, daemon->base, try_again, caller);
    http_accept(exchange, &handler, caller);
    try_again(caller);
}

const struct route_entry models_routes[] = {{"GET", "/v1/models", .serve = models_route}, {0}};
