/* Loads, finds and unloads the adapters of a simulated engine. */
#include "sim/engine/adapters.h"

#include <stdlib.h>

struct sim_adapter *sim_adapter_find(const struct sim_engine *engine, struct str quoted_name)
{
    LIST_FOR_EACH (adapter, &engine->adapters, struct sim_adapter, link)
        if (json_string_is(quoted_name, adapter->name))
            return adapter;
    return NULL;
}

const char *sim_adapter_load(struct sim_engine *engine, struct str body)
{
    struct str quoted_name = json_get(body, "lora_name");
    struct sim_adapter *adapter = sim_adapter_find(engine, quoted_name);
    bool replaces = sim_is_vllm(engine) && json_is_true(json_get(body, "load_inplace"));
    if (adapter && adapter->loaded && !replaces)
        return "an adapter of that name is loaded already";
    char *name = json_string_dup(quoted_name), *path = json_string_dup(json_get(body, "lora_path"));
    bool named = name && path;
    if (named && !adapter) {
        adapter = mem_zalloc(sizeof *adapter);
        adapter->name = mem_strdup(name);
        list_append(&engine->adapters, &adapter->link);
    }
    if (named) {
        mem_replace(&adapter->path, path);
        adapter->loaded = true;
    }
    free(name);
    free(path);
    return named ? NULL : "lora_name and lora_path must be strings";
}

const char *sim_adapter_unload(struct sim_engine *engine, struct str body)
{
    struct sim_adapter *adapter = sim_adapter_find(engine, json_get(body, "lora_name"));
    if (!adapter || !adapter->loaded)
        return "no adapter of that name is loaded";
    adapter->loaded = false;
    return NULL;
}

void sim_adapters_free(struct sim_engine *engine)
{
    LIST_FOR_EACH (adapter, &engine->adapters, struct sim_adapter, link) {
        free(adapter->name);
        free(adapter->path);
        free(adapter);
    }
}
