#include "dispatch/request/adapter_users.h"

#include "dispatch/request/aborts.h"
#include "dispatch/request/call.h"

/* vLLM takes an adapter as the model, and SGLang as MODEL:ADAPTER. */
static bool is_named_by(struct str quoted_model, const char *name)
{
    char *text = json_string_dup(quoted_model);
    struct str model = str_from(text);
    bool named = text && str_skip_end(&model, name) && (!model.len || model.ptr[model.len - 1] == ':');
    free(text);
    return named;
}

/* SGLang's `lora_path` holds a name, or one for each prompt. A body is searched for it only once. */
static bool names(struct request *request, const char *name)
{
    if (!request->lora_path.ptr) {
        struct str found = json_get(body_get(&request->body, BODY_ROOT), "lora_path");
        request->lora_path = found.ptr ? found : STR("null");
    }
    return json_string_is(request->lora_path, name) || json_array_has(request->lora_path, str_from(name)) ||
           is_named_by(body_get(&request->body, BODY_MODEL), name);
}

static void evict(const struct request *request)
{
    for (uint32_t i = 0; i < request->sample_count; i++)
        if (request->samples[i].call)
            call_evict(request->samples[i].call, "its adapter is being replaced");
}

bool adapter_users_visit(void *arg, struct adapter *adapter, enum users_action action)
{
    const struct daemon *daemon = arg;
    if (action == USERS_FIND && (adapter->may_have_unqueued || daemon->admission.waiting.count || daemon->submitting)) {
        adapter->leaving_ns = clock_now(); /* What has been accepted, and not yet queued, may name it too. */
        adapter->may_have_unqueued = daemon->admission.waiting.count || daemon->submitting;
        if (adapter->may_have_unqueued)
            return true;
    }
    LIST_FOR_EACH (request, &daemon->requests, struct request, link) {
        if (action == USERS_FIND && request->arrived_ns > adapter->leaving_ns)
            break;
        if (!names(request, adapter->name))
            continue;
        if (action == USERS_FIND)
            return true;
        if (action == USERS_ABORT)
            aborts_mark_request(request);
        else
            evict(request);
    }
    return false;
}
