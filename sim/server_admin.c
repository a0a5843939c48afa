/* A simulated engine's other routes: those of vLLM 0.35 in dev mode, those of SGLang 1.0, and /sim/ for tests. */
#include "base/hash.h"
#include "base/json_write.h"
#include "sim/server_engine.h"

#include <stdlib.h>

#define NO_ANSWER 0

struct admin {
    struct sim_engine *engine;
    struct str query, json, body;
    struct buf out;
};

static int say(struct admin *a, int status, const char *text)
{
    buf_add_text(&a->out, text);
    return status;
}

static int say_flag(struct admin *a, const char *key, bool value)
{
    buf_printf(&a->out, "{\"%s\":%s}", key, value ? "true" : "false");
    return 200;
}

static struct str query_value(const struct admin *a, const char *key, const char *otherwise)
{
    struct str found = str_from(otherwise);
    for (struct str rest = a->query, name, value; query_next(&rest, &name, &value);)
        found = str_is(name, key) ? value : found;
    return found;
}

static int health(struct admin *a)
{
    return a->engine->faults.left[FAULT_DEAD] ? 503 : 200;
}

static int models(struct admin *a)
{
    buf_printf(&a->out,
               "{\"object\":\"list\",\"data\":[{\"id\":\"" SIM_MODEL "\",\"object\":\"model\",\"created\":0,"
               "\"owned_by\":\"%s\",\"max_model_len\":%d}]}",
               sim_dialect_name(a->engine->options->dialect), SIM_CONTEXT_TOKENS);
    return 200;
}

static int detokenize(struct admin *a)
{
    struct buf bytes = {0}, text = {0};
    for (struct str rest = json_elements(json_get(a->json, "tokens")), id; json_next(&rest, NULL, &id);)
        sim_token_bytes(json_count_or(id, 0), &bytes);
    sim_repair_text(buf_str(&bytes), &text);
    json_open_object(&a->out, NULL);
    json_put_str(&a->out, a->engine->options->dialect == SIM_VLLM ? "prompt" : "text", buf_str(&text));
    json_close_object(&a->out);
    buf_free(&bytes);
    buf_free(&text);
    return 200;
}

static int label(struct admin *a)
{
    json_open_object(&a->out, NULL);
    json_put_text(&a->out, "model_path", a->engine->weights_path ? a->engine->weights_path : SIM_MODEL);
    json_put_text(&a->out, "weight_version", a->engine->label);
    json_close_object(&a->out);
    return health(a);
}

static void take_label(struct admin *a, const char *key)
{
    char *version = json_string_dup(json_get(a->json, key));
    if (version && strcmp(version, a->engine->label) != 0) {
        sim_close_spans(a->engine);
        mem_replace(&a->engine->label, version);
    }
    free(version);
}

static int set_label(struct admin *a)
{
    take_label(a, "new_version");
    return say_flag(a, "success", true);
}

/* A failed reload leaves weights that are neither the old nor the new. */
static int reload(struct admin *a, struct str path)
{
    struct sim_engine *engine = a->engine;
    if (json_type_of(path) != JSON_STRING)
        return say(a, 400, "{\"success\":false,\"message\":\"the path is missing\"}");
    bool hangs = fault_strikes(&engine->faults, FAULT_RELOAD_HANGS);
    if (hangs || fault_strikes(&engine->faults, FAULT_RELOAD_FAILS)) {
        engine->weights = ~engine->weights;
        return hangs ? NO_ANSWER
                     : say(a, engine->options->dialect == SIM_VLLM ? 500 : 400,
                           "{\"success\":false,\"message\":\"simulated failure\"}");
    }
    free(engine->weights_path);
    engine->weights_path = json_string_dup(path);
    engine->weights = hash_str(path, engine->options->seed);
    engine->reloads++;
    take_label(a, "weight_version");
    return engine->options->dialect == SIM_VLLM ? say(a, 200, "{\"results\":[null]}") : say_flag(a, "success", true);
}

static int resume(struct admin *a)
{
    a->engine->pause = SIM_RUNNING;
    a->engine->retracted = false;
    return say(a, 200, "{\"status\":\"resumed\"}");
}

static int flush(struct admin *a)
{
    bool preempts =
        a->engine->options->dialect == SIM_VLLM && str_is(query_value(a, "reset_running_requests", NULL), "true");
    bool idle = !a->engine->generations.count || a->engine->retracted || preempts;
    a->engine->flushes += idle;
    say_flag(a, "success", idle);
    return idle || a->engine->options->dialect == SIM_VLLM ? 200 : 400;
}

static int fall_asleep(struct admin *a)
{
    a->engine->asleep = true;
    return 200;
}

static int wake_up(struct admin *a)
{
    a->engine->asleep = false;
    return 200;
}

static int vllm_server_info(struct admin *a)
{
    buf_printf(&a->out, "{\"vllm_config\":{\"scheduler_config\":{\"max_num_seqs\":%u}}}",
               a->engine->ranks[0].model.hardware.slots);
    return 200;
}

static int vllm_metrics(struct admin *a)
{
    for (uint32_t rank = 0; rank < a->engine->options->ranks; rank++) {
        const struct model *model = &a->engine->ranks[rank].model;
        const struct {
            const char *name;
            double value;
        } figures[] = {{"num_requests_running", (double)model->running.count},
                       {"num_requests_waiting", (double)model->waiting.count},
                       {"kv_cache_usage_perc", (double)model->kv_used / model->hardware.kv_tokens},
                       {"generation_tokens_total", (double)model->generated_tokens},
                       {"num_preemptions_total", (double)model->preemptions}};
        for (size_t i = 0; i < COUNT_OF(figures); i++)
            buf_printf(&a->out, "vllm:%s{engine=\"%u\",model_name=\"" SIM_MODEL "\"} %.15g\n", figures[i].name, rank,
                       figures[i].value);
        buf_printf(&a->out, "vllm:engine_sleep_state{engine=\"%u\",sleep_state=\"awake\"} %d\n", rank,
                   !a->engine->asleep);
        buf_printf(&a->out, "vllm:cache_config_info{block_size=\"16\",engine=\"%u\",kv_cache_size_tokens=\"%u\"} 1.0\n",
                   rank, model->hardware.kv_tokens);
    }
    return 200;
}

/* `wait` answers at once, where a real engine first lets running requests finish. */
static int vllm_pause(struct admin *a)
{
    struct str mode = query_value(a, "mode", "abort");
    if (str_is(mode, "abort"))
        sim_abort(a->engine, STR(""), true);
    a->engine->pause = str_is(mode, "keep") ? SIM_FROZEN : SIM_REFUSING;
    a->engine->retracted |= str_is(mode, "keep") && str_is(query_value(a, "clear_cache", "true"), "true");
    return say(a, 200, "{\"status\":\"paused\"}");
}

static int vllm_is_paused(struct admin *a)
{
    return say_flag(a, "is_paused", a->engine->pause != SIM_RUNNING || a->engine->asleep);
}

static int vllm_is_sleeping(struct admin *a)
{
    return say_flag(a, "is_sleeping", a->engine->pause != SIM_RUNNING || a->engine->asleep);
}

static int vllm_rpc(struct admin *a)
{
    if (!json_string_is(json_get(a->json, "method"), "reload_weights"))
        return say(a, 500, "{\"error\":\"the only method here is reload_weights\"}");
    return reload(a, json_get(json_get(a->json, "kwargs"), "weights_path"));
}

static void abort_by(struct admin *a, struct str id, bool by_prefix)
{
    struct buf decoded = {0};
    a->engine->aborts++;
    if (json_decode(id, &decoded))
        sim_abort(a->engine, buf_str(&decoded), by_prefix);
    buf_free(&decoded);
}

static int vllm_abort(struct admin *a)
{
    struct str ids = json_elements(json_get(a->json, "request_ids")), id;
    if (!ids.len)
        abort_by(a, STR("\"\""), true);
    while (json_next(&ids, NULL, &id))
        abort_by(a, id, false);
    return say(a, 200, "{\"status\":\"aborted\"}");
}

static int sglang_ready(struct admin *a)
{
    return a->engine->pause == SIM_RUNNING ? 200 : 503;
}

static int sglang_loads(struct admin *a)
{
    buf_add_text(&a->out, "{\"loads\":[");
    for (uint32_t rank = 0; rank < a->engine->options->ranks; rank++) {
        const struct model *model = &a->engine->ranks[rank].model;
        json_open_object(&a->out, NULL);
        json_put_int(&a->out, "dp_rank", rank);
        json_put_int(&a->out, "num_running_reqs", (int64_t)model->running.count);
        json_put_int(&a->out, "num_waiting_reqs", (int64_t)model->waiting.count);
        json_put_int(&a->out, "num_used_tokens", (int64_t)model->kv_used);
        json_put_int(&a->out, "max_total_num_tokens", model->hardware.kv_tokens);
        json_put_int(&a->out, "max_running_requests", model->hardware.slots);
        json_put_number(&a->out, "token_usage", (double)model->kv_used / model->hardware.kv_tokens);
        json_close_object(&a->out);
    }
    return say(a, 200, "]}");
}

static int sglang_metrics(struct admin *a)
{
    for (uint32_t rank = 0; rank < a->engine->options->ranks; rank++)
        buf_printf(&a->out, "sglang:num_retracted_requests_total{dp_rank=\"%u\",tp_rank=\"0\"} %llu\n", rank,
                   (unsigned long long)a->engine->ranks[rank].model.preemptions);
    return 200;
}

static int sglang_pause(struct admin *a)
{
    struct str mode = json_get(a->json, "mode");
    if (!mode.ptr || json_string_is(mode, "abort"))
        sim_abort(a->engine, STR(""), true);
    a->engine->pause = SIM_FROZEN;
    a->engine->retracted |= json_string_is(mode, "retract");
    return say(a, 200, "{\"status\":\"ok\"}");
}

static int sglang_update(struct admin *a)
{
    return reload(a, json_get(a->json, "model_path"));
}

static int sglang_abort(struct admin *a)
{
    abort_by(a, json_is_true(json_get(a->json, "abort_all")) ? STR("\"\"") : json_get(a->json, "rid"), true);
    return 200;
}

static int set_faults(struct admin *a)
{
    struct error error;
    if (faults_parse(a->body, &a->engine->faults, &error))
        return say(a, 200, "{}");
    http_format_error(&a->out, 400, "invalid_fault", error.text);
    return 400;
}

static int state(struct admin *a)
{
    const struct sim_engine *engine = a->engine;
    json_open_object(&a->out, NULL);
    json_put_int(&a->out, "generations", (int64_t)engine->generations.count);
    json_open_array(&a->out, "calls");
    for (uint32_t rank = 0; rank < engine->options->ranks; rank++)
        json_put_int(&a->out, NULL, (int64_t)engine->ranks[rank].calls);
    json_close_array(&a->out);
    json_put_int(&a->out, "aborts", (int64_t)engine->aborts);
    json_put_int(&a->out, "disconnects", (int64_t)engine->disconnects);
    json_put_int(&a->out, "reloads", (int64_t)engine->reloads);
    json_put_int(&a->out, "flushes", (int64_t)engine->flushes);
    json_put_text(&a->out, "weights_path", engine->weights_path);
    json_put_bool(&a->out, "paused", engine->pause != SIM_RUNNING);
    return say(a, 200, "}");
}

enum { VLLM = 1 << SIM_VLLM, SGLANG = 1 << SIM_SGLANG, BOTH = VLLM | SGLANG };

static const struct {
    const char *path;
    int (*answer)(struct admin *a);
    unsigned dialects;
    bool changes; /* so it takes POST */
} routes[] = {
    {"/health", health, BOTH, false},
    {"/v1/models", models, BOTH, false},
    {"/detokenize", detokenize, BOTH, false},
    {"/update_weight_version", set_label, BOTH, true},
    {"/sim/faults", set_faults, BOTH, true},
    {"/sim/state", state, BOTH, false},
    {"/metrics", vllm_metrics, VLLM, false},
    {"/server_info", vllm_server_info, VLLM, false},
    {"/is_paused", vllm_is_paused, VLLM, false},
    {"/is_sleeping", vllm_is_sleeping, VLLM, false},
    {"/weight_info", label, VLLM, false},
    {"/pause", vllm_pause, VLLM, true},
    {"/resume", resume, VLLM, true},
    {"/sleep", fall_asleep, VLLM, true},
    {"/wake_up", wake_up, VLLM, true},
    {"/collective_rpc", vllm_rpc, VLLM, true},
    {"/reset_prefix_cache", flush, VLLM, true},
    {"/abort_requests", vllm_abort, VLLM, true},
    {"/metrics", sglang_metrics, SGLANG, false},
    {"/v1/loads", sglang_loads, SGLANG, false},
    {"/model_info", label, SGLANG, false},
    {"/ready", sglang_ready, SGLANG, false},
    {"/pause_generation", sglang_pause, SGLANG, true},
    {"/continue_generation", resume, SGLANG, true},
    {"/update_weights_from_disk", sglang_update, SGLANG, true},
    {"/flush_cache", flush, SGLANG, false},
    {"/abort_request", sglang_abort, SGLANG, true},
};

bool sim_admin(struct sim_engine *engine, struct http_exchange *exchange)
{
    const struct http_message *request = http_request_of(exchange);
    for (size_t i = 0; i < COUNT_OF(routes); i++) {
        if (!str_is(http_path(request), routes[i].path) || !(routes[i].dialects >> engine->options->dialect & 1))
            continue;
        struct admin a = {
            engine, http_query(request), json_parse(buf_str(&request->body), NULL), buf_str(&request->body), {0}};
        bool aborts = routes[i].answer == vllm_abort || routes[i].answer == sglang_abort;
        if (routes[i].changes && !aborts)
            sim_engine_catch_up(engine);
        else
            sim_engine_changed(engine);
        int status = routes[i].changes && strcmp(request->method, "POST") != 0 ? 405 : routes[i].answer(&a);
        if (routes[i].changes)
            sim_engine_changed(engine);
        if (status != NO_ANSWER)
            http_reply(exchange, status,
                       str_is(http_path(request), "/metrics") ? STR("Content-Type: text/plain\r\n") : HTTP_JSON,
                       buf_str(&a.out));
        buf_free(&a.out);
        return true;
    }
    return false;
}
