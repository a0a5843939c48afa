/* The admin routes of a simulated vLLM, in dev mode and with adapters allowed. */
#include "base/json/write.h"
#include "sim/engine/adapters.h"
#include "sim/engine/admin.h"
#include "sim/engine/generation.h"

static struct str query_value(const struct sim_call *call, const char *key, const char *otherwise)
{
    struct str found = str_from(otherwise);
    for (struct str rest = call->query, name, value; query_next(&rest, &name, &value);)
        found = str_is(name, key) ? value : found;
    return found;
}

static int say_flag(struct sim_call *call, const char *key, bool value)
{
    buf_printf(&call->out, "{\"%s\":%s}", key, value ? "true" : "false");
    return 200;
}

static int version(struct sim_call *call)
{
    return sim_say(call, 200, "{\"version\":\"" SIM_VLLM_RELEASE "\"}");
}

static int server_info(struct sim_call *call)
{
    buf_printf(&call->out, "{\"vllm_config\":{\"scheduler_config\":{\"max_num_seqs\":%u}}}",
               call->engine->ranks.items->model.hardware.slots);
    return 200;
}

static int metrics(struct sim_call *call)
{
    for (uint32_t rank = 0; rank < call->engine->options->ranks; rank++) {
        const struct model *model = &call->engine->ranks.items[rank].model;
        const struct {
            const char *name;
            double value;
        } figures[] = {{"num_requests_running", (double)model->running.count},
                       {"num_requests_waiting", (double)model->waiting.count},
                       {"kv_cache_usage_perc", (double)model->kv_used / model->hardware.kv_tokens},
                       {"generation_tokens_total", (double)model->generated_tokens},
                       {"num_preemptions_total", (double)model->preemptions}};
        for (size_t i = 0; i < COUNT_OF(figures); i++)
            buf_printf(&call->out, "vllm:%s{engine=\"%u\",model_name=\"" SIM_MODEL "\"} %.15g\n", figures[i].name, rank,
                       figures[i].value);
        if (model->hardware.drafting.accepted > 0)
            buf_printf(&call->out,
                       "vllm:spec_decode_num_drafts_total{engine=\"%u\"} %.15g\n"
                       "vllm:spec_decode_num_accepted_tokens_total{engine=\"%u\"} %.15g\n",
                       rank, model_drafts(model), rank, (double)model->generated_tokens - model_drafts(model));
        buf_printf(&call->out, "vllm:engine_sleep_state{engine=\"%u\",sleep_state=\"awake\"} %d\n", rank,
                   !call->engine->asleep);
        buf_printf(&call->out,
                   "vllm:cache_config_info{block_size=\"16\",engine=\"%u\",kv_cache_size_tokens=\"%u\"} 1.0\n", rank,
                   model->hardware.kv_tokens);
    }
    return 200;
}

static int weight_info(struct sim_call *call)
{
    json_open_object(&call->out, NULL);
    json_put_text(&call->out, "weight_version", call->engine->label);
    json_close_object(&call->out);
    return sim_health(call);
}

static int set_label(struct sim_call *call)
{
    sim_take_label(call, "new_version");
    sim_say(call, 200, "{\"success\":true");
    json_put_text(&call->out, "new_version", call->engine->label);
    return sim_say(call, 200, "}");
}

static int pause_engine(struct sim_call *call)
{
    struct sim_engine *engine = call->engine;
    struct str mode = query_value(call, "mode", "abort");
    if (str_is(mode, "abort"))
        sim_abort(engine, STR(""), true);
    engine->pause = str_is(mode, "keep") ? SIM_FROZEN : SIM_REFUSING;
    if (str_is(mode, "wait") && !sim_is_idle(engine))
        return SIM_WHEN_IDLE;
    if (str_is(query_value(call, "clear_cache", "true"), "true"))
        sim_retract(engine);
    return sim_say(call, 200, "{\"status\":\"paused\"}");
}

static int resume(struct sim_call *call)
{
    call->engine->pause = SIM_RUNNING;
    return sim_say(call, 200, "{\"status\":\"resumed\"}");
}

static int fall_asleep(struct sim_call *call)
{
    struct sim_engine *engine = call->engine;
    struct str mode = query_value(call, "mode", "abort");
    uint32_t level = json_count_or(query_value(call, "level", NULL), 1);
    if (str_is(mode, "abort"))
        sim_abort(engine, STR(""), true);
    if (str_is(mode, "wait") && !sim_is_idle(engine))
        return SIM_WHEN_IDLE;
    engine->asleep |= level ? SIM_WEIGHTS | SIM_KV_CACHE : SIM_SCHEDULING;
    if (level)
        sim_retract(engine);
    buf_printf(&call->out, "{\"status\":\"sleeping\",\"level\":%u}", level);
    return 200;
}

/* An engine that is wholly awake is no longer paused either. */
static int wake_up(struct sim_call *call)
{
    struct sim_engine *engine = call->engine;
    engine->asleep &= ~(sim_parts_named(call->query) | SIM_SCHEDULING);
    engine->pause = engine->asleep ? engine->pause : SIM_RUNNING;
    struct buf tags = {0};
    for (struct str rest = call->query, name, value; query_next(&rest, &name, &value);)
        if (str_is(name, "tags"))
            json_put_str(&tags, NULL, value);
    buf_printf(&call->out, "{\"status\":\"%s\",\"tags\":", engine->asleep ? "sleeping" : "awake");
    buf_printf(&call->out, tags.len ? "[%s]}" : "%snull}", buf_text(&tags));
    buf_free(&tags);
    return 200;
}

static int is_paused(struct sim_call *call)
{
    return say_flag(call, "is_paused", call->engine->pause != SIM_RUNNING || call->engine->asleep);
}

static int is_sleeping(struct sim_call *call)
{
    return say_flag(call, "is_sleeping", call->engine->pause != SIM_RUNNING || call->engine->asleep);
}

static int rpc(struct sim_call *call)
{
    if (!json_string_is(json_get(call->json, "method"), "reload_weights"))
        return sim_refuse(call, 500, "the only method here is reload_weights");
    int status = sim_reload(call->engine, json_get(json_get(call->json, "kwargs"), "weights_path"), 500);
    return status == 200 ? sim_say(call, 200, "{\"results\":[null]}") : sim_refuse(call, status, "simulated failure");
}

static int reset_prefix_cache(struct sim_call *call)
{
    if (str_is(query_value(call, "reset_running_requests", NULL), "true"))
        sim_retract(call->engine);
    return say_flag(call, "success", sim_flush(call->engine));
}

static int abort_requests(struct sim_call *call)
{
    struct sim_engine *engine = call->engine;
    struct str rest = json_elements(json_get(call->json, "request_ids"));
    size_t count = rest.len ? 0 : engine->generations.count;
    if (!rest.len) {
        engine->aborts++;
        sim_abort(engine, STR(""), true);
    }
    for (struct str id; json_next(&rest, NULL, &id); count++) {
        struct buf decoded = {0};
        engine->aborts++;
        if (json_decode(id, &decoded))
            sim_abort(engine, buf_str(&decoded), false);
        buf_free(&decoded);
    }
    buf_printf(&call->out, "{\"status\":\"aborted\",\"aborted\":%zu}", count);
    return 200;
}

static int load_adapter(struct sim_call *call)
{
    const char *problem = sim_adapter_load(call->engine, call->json);
    return problem ? sim_refuse(call, 400, problem) : sim_say(call, 200, "The adapter is loaded.");
}

static int unload_adapter(struct sim_call *call)
{
    const char *problem = sim_adapter_unload(call->engine, call->json);
    return problem ? sim_refuse(call, 404, problem) : sim_say(call, 200, "The adapter is unloaded.");
}

const struct sim_route sim_vllm_routes[] = {
    {"/version", version, 0},
    {"/server_info", server_info, 0},
    {"/metrics", metrics, SIM_PLAIN_TEXT},
    {"/weight_info", weight_info, 0},
    {"/is_paused", is_paused, 0},
    {"/is_sleeping", is_sleeping, 0},
    {"/update_weight_version", set_label, SIM_POST},
    {"/pause", pause_engine, SIM_POST},
    {"/resume", resume, SIM_POST},
    {"/sleep", fall_asleep, SIM_POST},
    {"/wake_up", wake_up, SIM_POST},
    {"/collective_rpc", rpc, SIM_POST},
    {"/reset_prefix_cache", reset_prefix_cache, SIM_POST},
    {"/abort_requests", abort_requests, SIM_POST | SIM_ABORTS},
    {"/v1/load_lora_adapter", load_adapter, SIM_POST | SIM_PLAIN_TEXT},
    {"/v1/unload_lora_adapter", unload_adapter, SIM_POST | SIM_PLAIN_TEXT},
    {0},
};
