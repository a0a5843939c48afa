#include "engines/dynamo/system_port.h"

#include "base/json/write.h"

enum sets_version { SETS_NONE, SETS_OPEN, SETS_LABEL };

static const struct counterpart {
    const char *path, *route;
    const char *method; /* The port calls this method of vLLM's workers. */
    const char *passes; /* This member of the trainer's body is the method's argument. */
    enum sets_version sets;
} counterparts[] = {
    {"/pause", "/engine/pause_generation", NULL, NULL, SETS_NONE},
    {"/resume", "/engine/resume_generation", NULL, NULL, SETS_NONE},
    {"/reset_prefix_cache", "/engine/flush_cache", NULL, NULL, SETS_NONE},
    {GET_LABEL, GET_LABEL, NULL, NULL, SETS_NONE},
    {"/init_weight_transfer_engine", JOIN_GROUP, "init_weight_transfer_engine", "init_info", SETS_NONE},
    {"/shutdown_weight_transfer_engine", "/engine/liveness_probe", NULL, NULL, SETS_NONE}, /* It cannot leave. */
    {"/start_weight_update", UPDATE, "start_weight_update", NULL, SETS_OPEN},
    {"/update_weights", UPDATE, "update_weights", "update_info", SETS_OPEN},
    {"/finish_weight_update", UPDATE, "finish_weight_update", NULL, SETS_LABEL},
    {"/update_weight_version", UPDATE, "check_health", NULL, SETS_LABEL},
    {"/collective_rpc", "/engine/update_weights_from_disk", NULL, NULL, SETS_LABEL},
};

/* vLLM takes these in the query, and the port in the body. Their defaults are vLLM's. */
static void put_pause_options(struct str query, struct buf *out)
{
    const char *mode = "abort";
    bool clears = true;
    for (struct str key, value; query_next(&query, &key, &value);) {
        if (str_is(key, "mode"))
            mode = str_is(value, "keep") ? "keep" : str_is(value, "wait") ? "wait" : "abort";
        else if (str_is(key, "clear_cache"))
            clears = !str_is_nocase(value, "false") && !str_is(value, "0");
    }
    json_put_text(out, "mode", mode);
    json_put_bool(out, "clear_cache", clears);
}

/* Of vLLM's /collective_rpc, only a reload from disk has a counterpart. */
static struct str reload_path(struct str json)
{
    bool reloads = json_string_is(json_get(json, "method"), "reload_weights");
    return reloads ? json_get(json_get(json, "kwargs"), "weights_path") : STR_NONE;
}

static void put_version(enum sets_version sets, struct str json, const char *label, struct buf *out)
{
    struct str given = json_get(json, "new_version");
    if (sets == SETS_LABEL && given.ptr)
        json_put_raw(out, "weight_version", given);
    else
        json_put_text(out, "weight_version", sets == SETS_OPEN ? OPEN : label ? label : UNFINISHED);
    json_put_bool(out, "reset_prefix_cache", false);
}

bool system_port_translate(const struct engine *engine, struct str target, struct str body, const char *label,
                           struct admin_call *out)
{
    (void)engine;
    struct str query = target, path, json = json_parse(body, NULL);
    str_next(&query, '?', &path);
    const struct counterpart *to = counterparts;
    while (to < counterparts + COUNT_OF(counterparts) && !str_is(path, to->path))
        to++;
    if (to == counterparts + COUNT_OF(counterparts) || (to->passes && !json_get(json, to->passes).ptr) ||
        (str_is(path, "/collective_rpc") && !reload_path(json).ptr))
        return false;
    buf_add_text(&out->target, to->route);
    json_open_object(&out->body, NULL);
    if (str_is(path, "/pause"))
        put_pause_options(query, &out->body);
    if (reload_path(json).ptr)
        json_put_raw(&out->body, "model_path", reload_path(json));
    if (to->method)
        json_put_text(&out->body, "engine_rpc", to->method);
    if (to->passes)
        json_put_raw(&out->body, to->passes, json_get(json, to->passes));
    if (to->sets != SETS_NONE)
        put_version(to->sets, json, label, &out->body);
    json_close_object(&out->body);
    return true;
}
