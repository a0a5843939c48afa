/* A simulated engine's LoRA adapters. An adapter is only a path, on which the tokens of its requests depend. */
#include "base/json/write.h"
#include "sim/engine/admin.h"

#include <stdlib.h>

struct sim_adapter *sim_adapter_find(const struct sim_engine *engine, struct str quoted_name)
{
    LIST_FOR_EACH (adapter, &engine->adapters, struct sim_adapter, link)
        if (json_string_is(quoted_name, adapter->name))
            return adapter;
    return NULL;
}

const char *sim_adapter_load(struct sim_call *call)
{
    struct str quoted_name = json_get(call->json, "lora_name");
    struct sim_adapter *adapter = sim_adapter_find(call->engine, quoted_name);
    bool replaces = sim_is_vllm(call->engine) && json_is_true(json_get(call->json, "load_inplace"));
    if (adapter && adapter->loaded && !replaces)
        return "an adapter of that name is loaded already";
    char *name = json_string_dup(quoted_name), *path = json_string_dup(json_get(call->json, "lora_path"));
    bool named = name && path;
    if (named && !adapter) {
        adapter = mem_zalloc(sizeof *adapter);
        adapter->name = mem_strdup(name);
        list_append(&call->engine->adapters, &adapter->link);
    }
    if (named) {
        mem_replace(&adapter->path, path);
        adapter->loaded = true;
    }
    free(name);
    free(path);
    return named ? NULL : "lora_name and lora_path must be strings";
}

const char *sim_adapter_unload(struct sim_call *call)
{
    struct sim_adapter *adapter = sim_adapter_find(call->engine, json_get(call->json, "lora_name"));
    if (!adapter || !adapter->loaded)
        return "no adapter of that name is loaded";
    adapter->loaded = false;
    return NULL;
}

static void put_model(struct sim_call *call, const struct sim_adapter *adapter)
{
    json_open_object(&call->out, NULL);
    json_put_text(&call->out, "id", adapter ? adapter->name : SIM_MODEL);
    json_put_text(&call->out, "object", "model");
    json_put_int(&call->out, "created", 0);
    json_put_text(&call->out, "owned_by", sim_dialect_name(call->engine->options->dialect));
    json_put_text(&call->out, "root", adapter ? adapter->path : SIM_MODEL);
    json_put_text(&call->out, "parent", adapter ? SIM_MODEL : NULL);
    if (adapter)
        json_put_text(&call->out, "max_model_len", NULL);
    else
        json_put_int(&call->out, "max_model_len", SIM_CONTEXT_TOKENS);
    json_close_object(&call->out);
}

int sim_list_models(struct sim_call *call)
{
    buf_add_text(&call->out, "{\"object\":\"list\",\"data\":[");
    put_model(call, NULL);
    LIST_FOR_EACH (adapter, &call->engine->adapters, struct sim_adapter, link)
        if (adapter->loaded)
            put_model(call, adapter);
    return sim_say(call, 200, "]}");
}

void sim_adapters_free(struct sim_engine *engine)
{
    LIST_FOR_EACH (adapter, &engine->adapters, struct sim_adapter, link) {
        free(adapter->name);
        free(adapter->path);
        free(adapter);
    }
}
