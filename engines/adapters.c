#include "engines/adapters.h"

#include "base/hash.h"
#include "base/json/write.h"
#include "engines/fleet.h"

struct adapter *adapter_find(const struct fleet *fleet, const char *name)
{
    VEC_FOR_EACH (adapter, &fleet->adapters.loaded)
        if (strcmp(adapter->name, name) == 0)
            return adapter;
    return NULL;
}

struct adapter_copy *adapter_copy_find(const struct engine *engine, const char *name)
{
    VEC_FOR_EACH (copy, &engine->adapters.copies)
        if (strcmp(copy->name, name) == 0)
            return copy;
    return NULL;
}

bool adapter_name_is_used(const struct fleet *fleet, const char *name)
{
    return adapter_find(fleet, name) || map_get(&fleet->adapters.unloaded, hash_str(str_from(name), 0));
}

static void adapter_free(struct adapter *adapter)
{
    free(adapter->name);
    free(adapter->route);
    free(adapter->body);
    free(adapter->authorization);
}

static char *copy_if_present(struct str text)
{
    return text.ptr ? str_dup(text) : NULL;
}

struct adapter *adapter_put(struct fleet *fleet, const char *name, struct str route, struct str body,
                            struct str authorization)
{
    struct adapter fresh = {.name = mem_strdup(name),
                            .route = copy_if_present(route),
                            .body = copy_if_present(body),
                            .authorization = copy_if_present(authorization),
                            .serial = ++fleet->adapters.last_serial};
    struct adapter *known = adapter_find(fleet, name);
    if (!known)
        return VEC_ADD(&fleet->adapters.loaded, fresh);
    adapter_free(known);
    *known = fresh;
    return known;
}

void adapter_remove(struct fleet *fleet, const char *name)
{
    struct fleet_adapters *adapters = &fleet->adapters;
    struct adapter *adapter = adapter_find(fleet, name);
    map_put(&adapters->unloaded, hash_str(str_from(name), 0), adapters);
    if (!adapter)
        return;
    adapter_free(adapter);
    VEC_REMOVE(&adapters->loaded, (size_t)(adapter - adapters->loaded.items));
}

static void forget_copies(struct engine_adapters *adapters)
{
    VEC_FOR_EACH (copy, &adapters->copies)
        free(copy->name);
    VEC_FREE(&adapters->copies);
}

void adapters_forget(struct fleet *fleet)
{
    adapters_free(&fleet->adapters);
    FOR_EACH_ENGINE (engine, fleet)
        forget_copies(&engine->adapters);
}

void adapter_copy_put(struct engine *engine, const char *name, uint64_t serial)
{
    struct adapter_copy *copy = adapter_copy_find(engine, name);
    if (!copy)
        copy = VEC_ADD(&engine->adapters.copies, (struct adapter_copy){.name = mem_strdup(name)});
    copy->serial = serial;
    copy->unlisted = false;
}

void adapter_copy_remove(struct engine *engine, const char *name)
{
    struct adapter_copy *copy = adapter_copy_find(engine, name);
    if (!copy)
        return;
    free(copy->name);
    VEC_REMOVE(&engine->adapters.copies, (size_t)(copy - engine->adapters.copies.items));
}

const struct adapter *adapter_lacked_by(const struct engine *engine)
{
    VEC_FOR_EACH (adapter, &engine->fleet->adapters.loaded) {
        const struct adapter_copy *copy = adapter_copy_find(engine, adapter->name);
        if (adapter->body && (!copy || copy->serial != adapter->serial || copy->unlisted))
            return adapter;
    }
    return NULL;
}

void adapters_judge(struct engine *engine)
{
    struct engine_adapters *own = &engine->adapters;
    const struct adapter *lacked = adapter_lacked_by(engine);
    mem_replace(&own->problem, NULL);
    if (lacked)
        own->problem =
            mem_printf("it lacks the adapter %.*s, and is given it until that works or it is unloaded%s%s",
                       STR_ARG(str_from(lacked->name)), own->failure ? ": " : "", own->failure ? own->failure : "");
    own->settled = false;
    engine_publish(engine);
}

void adapters_judge_all(struct fleet *fleet)
{
    FOR_EACH_ENGINE (engine, fleet)
        adapters_judge(engine);
}

bool adapters_supersede_model(const struct fleet *fleet, struct str quoted_id)
{
    char *name = json_string_dup(quoted_id);
    bool used = name && adapter_name_is_used(fleet, name);
    free(name);
    return used;
}

void adapters_put_models(const struct fleet *fleet, struct buf *json)
{
    struct str base = STR_NONE;
    FOR_EACH_ENGINE (engine, fleet)
        base = base.ptr ? base : json_first(json_get(buf_str(&engine->models), "data"));
    static const char *const inherited[] = {"created", "owned_by", "max_model_len"};
    VEC_FOR_EACH (adapter, &fleet->adapters.loaded) {
        if (adapter->leaving_ns)
            continue;
        struct str path = json_get(json_parse(str_from(adapter->body), NULL), "lora_path"), id = json_get(base, "id");
        json_open_object(json, NULL);
        json_put_text(json, "id", adapter->name);
        json_put_text(json, "object", "model");
        json_put_raw(json, "root", path.ptr ? path : STR("null"));
        json_put_raw(json, "parent", id.ptr ? id : STR("null"));
        for (size_t i = 0; i < COUNT_OF(inherited); i++)
            if (json_get(base, inherited[i]).ptr)
                json_put_raw(json, inherited[i], json_get(base, inherited[i]));
        json_close_object(json);
    }
}

/* An adapter that is leaving is left out, since the requests that it stays for end with this process. */
void adapters_save(const struct fleet *fleet, struct buf *json)
{
    const struct fleet_adapters *adapters = &fleet->adapters;
    if (!adapters->last_serial && !adapters->changing)
        return;
    json_open_object(json, "adapters");
    json_put_int(json, "last_serial", (int64_t)adapters->last_serial);
    json_put_text(json, "changing", adapters->changing);
    json_put_text(json, "version", fleet->weights->version);
    json_put_text(json, "base_version", fleet->weights->base_version);
    json_open_array(json, "loaded");
    VEC_FOR_EACH (adapter, &adapters->loaded) {
        if (adapter->leaving_ns)
            continue;
        json_open_object(json, NULL);
        json_put_text(json, "name", adapter->name);
        json_put_text(json, "route", adapter->route);
        json_put_text(json, "body", adapter->body);
        json_put_int(json, "serial", (int64_t)adapter->serial);
        json_close_object(json);
    }
    json_close_array(json);
    json_close_object(json);
}

void adapters_save_copies(const struct engine *engine, struct buf *json)
{
    if (!engine->adapters.copies.count)
        return;
    json_open_array(json, "adapters");
    VEC_FOR_EACH (copy, &engine->adapters.copies) {
        json_open_object(json, NULL);
        json_put_text(json, "name", copy->name);
        json_put_int(json, "serial", (int64_t)copy->serial);
        json_close_object(json);
    }
    json_close_array(json);
}

static void restore_adapter(struct fleet *fleet, struct str saved)
{
    char *name = json_string_dup(json_get(saved, "name")), *route = json_string_dup(json_get(saved, "route"));
    char *body = json_string_dup(json_get(saved, "body"));
    uint64_t serial = json_count_or(json_get(saved, "serial"), UNKNOWN_LOAD);
    if (name && route && body && serial != UNKNOWN_LOAD)
        adapter_put(fleet, name, str_from(route), str_from(body), STR_NONE)->serial = serial;
    free(name);
    free(route);
    free(body);
}

void adapters_restore(struct fleet *fleet, struct str saved, bool stopped_cleanly)
{
    saved = json_get(saved, "adapters");
    uint64_t last_serial = MAX(fleet->adapters.last_serial, json_count_or(json_get(saved, "last_serial"), 0));
    for (struct str rest = json_elements(json_get(saved, "loaded")), adapter; json_next(&rest, NULL, &adapter);)
        restore_adapter(fleet, adapter);
    fleet->adapters.last_serial = last_serial;
    fleet->adapters.may_be_new_run = stopped_cleanly && fleet->adapters.loaded.count;

    char *changing = json_string_dup(json_get(saved, "changing"));
    FOR_EACH_ENGINE (engine, fleet)
        if (changing)
            adapter_copy_put(engine, changing, UNKNOWN_LOAD);
    free(changing);

    char *version = json_string_dup(json_get(saved, "version"));
    char *base_version = json_string_dup(json_get(saved, "base_version"));
    if (version && base_version)
        weights_on_adapted_fleet_restored(fleet, version, base_version);
    if (!fleet->weights->managed && !fleet->adapters.loaded.count)
        weights_on_adapters_forgotten(fleet);
    free(version);
    free(base_version);
}

void adapters_restore_copies(struct engine *engine, struct str saved)
{
    for (struct str rest = json_elements(json_get(saved, "adapters")), copy; json_next(&rest, NULL, &copy);) {
        char *name = json_string_dup(json_get(copy, "name"));
        uint64_t serial = json_count_or(json_get(copy, "serial"), UNKNOWN_LOAD);
        if (name)
            adapter_copy_put(engine, name, serial);
        engine->fleet->adapters.last_serial = MAX(engine->fleet->adapters.last_serial, serial);
        free(name);
    }
}

void adapters_free(struct fleet_adapters *adapters)
{
    VEC_FOR_EACH (adapter, &adapters->loaded)
        adapter_free(adapter);
    VEC_FREE(&adapters->loaded);
    map_free(&adapters->unloaded);
    free(adapters->changing);
    *adapters = (struct fleet_adapters){.last_serial = adapters->last_serial};
}

void adapter_copies_free(struct engine_adapters *adapters)
{
    forget_copies(adapters);
    mem_replace(&adapters->problem, NULL);
}
