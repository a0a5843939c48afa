#include "sync/trainer/routes.h"

#include "net/url.h"
#include "sync/core/updater.h"

#include <stdlib.h>

struct str query_get(const struct http_message *message, const char *name)
{
    struct str found = STR_NONE;
    for (struct str rest = http_query(message), key, value; query_next(&rest, &key, &value);)
        found = str_is(key, name) ? value : found;
    return found;
}

static bool contains(struct str text, const char *part)
{
    return text.ptr && memmem(text.ptr, text.len, part, strlen(part));
}

/* vLLM takes its options from the query, and ignores a body. */
static bool read_mode(struct admin_request *request, struct error *error)
{
    struct str mode = query_get(request->message, "mode");
    request->quiesce = str_is(mode, "keep") ? QUIESCE_KEEP : str_is(mode, "wait") ? QUIESCE_DRAIN : QUIESCE_ABORT;
    return !mode.ptr || request->quiesce != QUIESCE_ABORT || str_is(mode, "abort") ||
           FAIL(error, "the parameter mode must be abort, wait or keep");
}

static bool read_pause(struct admin_request *request, struct error *error)
{
    struct str clear = query_get(request->message, "clear_cache");
    request->traits |= str_is_nocase(clear, "false") || str_is(clear, "0") ? 0 : TRAIT_FLUSHES;
    return read_mode(request, error);
}

static bool read_sglang_pause(struct admin_request *request, struct error *error)
{
    struct str mode = json_get(request->json, "mode");
    request->quiesce =
        json_string_is(mode, "retract") || json_string_is(mode, "in_place") ? QUIESCE_KEEP : QUIESCE_ABORT;
    return !mode.ptr || request->quiesce == QUIESCE_KEEP || json_string_is(mode, "abort") ||
           FAIL(error, "the field mode must be abort, retract or in_place");
}

static bool read_sleep(struct admin_request *request, struct error *error)
{
    struct str text = query_get(request->message, "level");
    uint64_t level = 1;
    if (text.ptr && !(str_to_u64(text, &level) && level <= 2))
        return FAIL(error, "the parameter level must be 0, 1 or 2");
    request->sleep = level ? SLEEP_WEIGHTS | SLEEP_CACHE : SLEEP_SCHEDULING;
    request->traits |= (level ? TRAIT_FLUSHES : 0) | (level == 2 ? TRAIT_DROPS_WEIGHTS : 0);
    return read_mode(request, error);
}

static unsigned tags_in(struct str text)
{
    return (contains(text, "weights") ? SLEEP_WEIGHTS : 0) | (contains(text, "kv_cache") ? SLEEP_CACHE : 0) |
           (contains(text, "cuda_graph") ? SLEEP_GRAPHS : 0) | (contains(text, "scheduling") ? SLEEP_SCHEDULING : 0);
}

/* vLLM has the tags in the query, and SGLang in the body. To give none means all. */
static bool read_tags(struct admin_request *request, struct error *error)
{
    (void)error;
    unsigned tags = tags_in(http_query(request->message)) | tags_in(json_get(request->json, "tags"));
    request->sleep = tags ? tags : SLEEP_ALL & ~SLEEP_SCHEDULING;
    request->sleep |= request->op == OP_WAKE ? SLEEP_SCHEDULING : 0;
    request->traits |= request->op == OP_SLEEP && request->sleep & SLEEP_CACHE ? TRAIT_FLUSHES : 0;
    return true;
}

static bool read_ranks(struct str info, struct admin_request *request, struct error *error)
{
    if (json_get(info, "replica_rank").ptr)
        return FAIL(error, "tailgate cannot share out replica_rank: send this trainer's admin calls to the engines");
    request->rank_offset = json_get(info, "rank_offset");
    if (!request->rank_offset.ptr)
        return true;
    struct str without_trainer = json_get(info, "inference_world_size");
    request->first_rank = json_count_or(request->rank_offset, UINT32_MAX);
    request->workers = without_trainer.ptr ? json_count_or(without_trainer, 0)
                                           : json_count_or(json_get(info, "world_size"), 0) - request->first_rank;
    return (request->first_rank < UINT32_MAX && request->workers > 0) ||
           FAIL(error, "the field rank_offset must be a whole number, and the world size must be above it");
}

static bool read_join(struct admin_request *request, struct error *error)
{
    struct str info = json_get(request->json, "init_info");
    return read_ranks(info.ptr ? info : request->json, request, error);
}

/* prime-rl's folders end in step_N. */
static char *step_of(struct str path)
{
    char *folder = json_string_dup(path), *last = folder ? strrchr(folder, '/') : NULL;
    struct str name = str_from(last ? last + 1 : folder);
    uint64_t step;
    char *version = str_skip(&name, "step_") && str_to_u64(name, &step) ? str_dup(name) : NULL;
    free(folder);
    return version;
}

static bool read_label(struct str label, struct admin_request *request, struct error *error)
{
    return !json_given(label) || sync_version_parse(label, &request->version, error);
}

static bool read_update(struct admin_request *request, struct error *error)
{
    struct str json = request->json, info = json_get(json, "update_info");
    if (json_type_of(info) == JSON_ARRAY)
        return FAIL(error, "tailgate cannot share out a list of update_info: send one that is for every worker");
    request->traits |= info.ptr ? TRAIT_BUCKET : 0;
    if (json_is_true(json_get(json, "abort_all_requests")))
        request->quiesce = QUIESCE_ABORT;
    if (str_is(json_get(json, "flush_cache"), "false"))
        request->traits &= ~(unsigned)TRAIT_FLUSHES;
    if (json_get(json, "weight_dir").ptr)
        request->traits |= TRAIT_PATH_UNSURE;
    if (!json_given(json_get(json, "load_format")))
        request->path =
            json_string_dup(json_get(json, request->traits & TRAIT_PATH_UNSURE ? "weight_dir" : "model_path"));
    request->version = step_of(json_get(json, "weight_dir"));
    return request->version || read_label(json_get(json, "weight_version"), request, error);
}

static bool read_path(struct admin_request *request, struct error *error)
{
    (void)error;
    request->path = json_string_dup(json_get(request->json, "model_path"));
    return true;
}

static bool read_new_label(struct admin_request *request, struct error *error)
{
    if (json_is_true(json_get(request->json, "abort_all_requests")))
        request->quiesce = QUIESCE_ABORT;
    request->traits |= json_get(request->json, "abort_all_requests").ptr ? 0 : TRAIT_MAY_ABORT;
    return sync_version_parse(json_get(request->json, "new_version"), &request->version, error);
}

static bool read_selector(struct admin_request *request, struct error *error)
{
    (void)error;
    request->traits |= json_string_is(json_get(request->json, "selector"), "draft") ? TRAIT_DRAFT : 0;
    return true;
}

static bool read_adapter(struct admin_request *request, struct error *error)
{
    request->adapter = json_string_dup(json_get(request->json, "lora_name"));
    request->version = step_of(json_get(request->json, "lora_path"));
    return request->adapter || FAIL(error, "the field lora_name must be a string");
}

/* Worker extensions are the trainer's own, so their methods can only be told by name. */
static bool read_rpc(struct admin_request *request, struct error *error)
{
    struct str method = json_get(request->json, "method"), kwargs = json_get(request->json, "kwargs");
    if (json_type_of(method) != JSON_STRING)
        return FAIL(error, "the field method must be a string");
    if (contains(method, "\"init_") || contains(method, "_init")) {
        struct str info = json_get(kwargs, "init_info");
        request->op = OP_JOIN;
        return read_ranks(info.ptr ? info : kwargs, request, error) &&
               (request->rank_offset.ptr ||
                FAIL(error, "%.*s seems to form a group, and tailgate finds no rank_offset in its kwargs to share out",
                     STR_ARG(method)));
    }
    if (contains(method, "start_weight_update") || contains(method, "finish_weight_update")) {
        request->op = contains(method, "start_") ? OP_START : OP_FINISH;
        request->traits |= TRAIT_COLLECTIVE;
    } else if (contains(method, "load_weights") || contains(method, "update_weights_from_disk")) {
        request->op = OP_LOAD;
        if (json_string_is(method, "reload_weights")) {
            request->traits |= TRAIT_OWN_RELOAD;
            request->path = json_string_dup(json_get(kwargs, "weights_path"));
        }
    } else if (contains(method, "update_weight") || contains(method, "update_named_param")) {
        request->op = OP_LOAD;
        request->traits |= TRAIT_COLLECTIVE | (contains(method, "_from_path") ? 0 : TRAIT_BUCKET);
    }
    return true;
}

#define GET TRAIT_GET
#define POST TRAIT_POST
#define GROUP (TRAIT_POST | TRAIT_COLLECTIVE)

/* clang-format off */
static const struct admin_route routes[] = {
    /* Both engines have these. */
    {"/tokenize", OP_ASK_ONE, POST, 0, NULL},
    {"/detokenize", OP_ASK_ONE, POST, 0, NULL},
    {"/v1/messages/count_tokens", OP_ASK_ONE, POST, 0, NULL},
    {"/server_info", OP_ASK_ONE, GET, 0, NULL},
    {"/start_profile", OP_TELL_ALL, POST, 0, NULL},
    {"/stop_profile", OP_TELL_ALL, POST, 0, NULL},
    {"/update_weight_version", OP_LABEL, POST, QUIESCE_KEEP, read_new_label},

    /* These are vLLM's. */
    {"/version", OP_ASK_ONE, GET, 0, NULL},
    {"/tokenizer_info", OP_ASK_ONE, GET, 0, NULL},
    {"/v1/completions/render", OP_ASK_ONE, POST, 0, NULL},
    {"/v1/chat/completions/render", OP_ASK_ONE, POST, 0, NULL},
    {"/v1/responses/render", OP_ASK_ONE, POST, 0, NULL},
    {"/v1/messages/render", OP_ASK_ONE, POST, 0, NULL},
    {"/get_world_size", OP_WORLD_SIZE, GET, 0, NULL},
    {"/reset_prefix_cache", OP_TELL_ALL, POST | TRAIT_FLUSHES, 0, NULL},
    {"/reset_mm_cache", OP_TELL_ALL, POST, 0, NULL},
    {"/reset_encoder_cache", OP_TELL_ALL, POST, 0, NULL},
    {"/abort_requests", OP_ABORT, POST, 0, NULL},
    {"/pause", OP_PAUSE, POST, 0, read_pause},
    {"/resume", OP_RESUME, POST, 0, NULL},
    {"/sleep", OP_SLEEP, POST, 0, read_sleep},
    {"/wake_up", OP_WAKE, POST, 0, read_tags},
    {"/init_weight_transfer_engine", OP_JOIN, POST | TRAIT_OWN_GROUP, 0, read_join},
    {"/shutdown_weight_transfer_engine", OP_LEAVE, POST, 0, NULL},
    {"/start_weight_update", OP_START, GROUP, QUIESCE_DRAIN, NULL},
    {"/start_draft_weight_update", OP_START, GROUP | TRAIT_DRAFT, QUIESCE_DRAIN, NULL},
    {"/update_weights", OP_LOAD, GROUP, QUIESCE_DRAIN, read_update},
    {"/finish_weight_update", OP_FINISH, GROUP, QUIESCE_DRAIN, read_update},
    {"/collective_rpc", OP_TELL_ALL, POST, QUIESCE_DRAIN, read_rpc},
    {"/v1/load_lora_adapter", OP_LOAD_ADAPTER, POST, QUIESCE_KEEP, read_adapter},
    {"/v1/unload_lora_adapter", OP_UNLOAD_ADAPTER, POST, 0, read_adapter},

    /* These are SGLang's. */
    {"/v1/tokenize", OP_ASK_ONE, POST, 0, NULL},
    {"/v1/detokenize", OP_ASK_ONE, POST, 0, NULL},
    {"/get_server_info", OP_ASK_ONE, GET, 0, NULL},
    {"/model_info", OP_ASK_ONE, GET, 0, NULL},
    {"/get_model_info", OP_ASK_ONE, GET, 0, NULL},
    {"/flush_cache", OP_TELL_ALL, GET | POST | TRAIT_FLUSHES, 0, NULL},
    {"/abort_request", OP_ABORT, POST, 0, NULL},
    {"/pause_generation", OP_PAUSE, POST, 0, read_sglang_pause},
    {"/continue_generation", OP_RESUME, POST, 0, NULL},
    {"/release_memory_occupation", OP_SLEEP, POST, QUIESCE_DRAIN, read_tags},
    {"/resume_memory_occupation", OP_WAKE, POST, 0, read_tags},
    {"/init_weights_update_group", OP_JOIN, POST | TRAIT_OWN_GROUP, 0, read_join},
    {"/destroy_weights_update_group", OP_LEAVE, POST, 0, NULL},
    {"/begin_weight_update", OP_START, GROUP, QUIESCE_DRAIN, read_selector},
    {"/update_weights_from_distributed", OP_LOAD, GROUP | TRAIT_BUCKET | TRAIT_FLUSHES, QUIESCE_DRAIN, read_update},
    {"/update_weights_from_disk", OP_LOAD, POST | TRAIT_FLUSHES, QUIESCE_DRAIN, read_update},
    {"/end_weight_update", OP_FINISH, GROUP, QUIESCE_DRAIN, NULL},
    {"/load_lora_adapter", OP_LOAD_ADAPTER, POST, QUIESCE_KEEP, read_adapter},
    {"/unload_lora_adapter", OP_UNLOAD_ADAPTER, POST, 0, read_adapter},

    /* prime-rl, SkyRL and AReaL add these to vLLM. */
    {"/liveness", OP_TELL_ALL, GET, 0, NULL},
    {"/init_broadcaster", OP_JOIN, POST | TRAIT_OWN_RANKS, 0, read_join},
    {"/fetch_weights", OP_TELL_ALL, POST, 0, NULL},
    {"/skyrl/v1/load_lora_adapter", OP_LOAD_ADAPTER, POST, QUIESCE_KEEP, read_adapter},
    {"/areal_pause_generation", OP_PAUSE, POST | TRAIT_FLUSHES, QUIESCE_ABORT, NULL},
    {"/areal_continue_generation", OP_RESUME, POST, 0, NULL},
    {"/areal_init_weights_update_group", OP_JOIN, POST | TRAIT_OWN_RANKS, 0, read_join},
    {"/areal_set_update_weight_meta", OP_TELL_ALL, POST, 0, NULL},
    {"/areal_set_update_weight_meta_lora", OP_TELL_ALL, POST, 0, NULL},
    {"/areal_update_weights", OP_LOAD, POST | TRAIT_FLUSHES, QUIESCE_ABORT, read_path},
    {"/areal_update_weights_xccl", OP_LOAD, GROUP | TRAIT_BUCKET | TRAIT_FLUSHES, QUIESCE_ABORT, NULL},
    {"/areal_update_weights_lora_xccl", OP_LOAD, GROUP | TRAIT_BUCKET | TRAIT_FLUSHES, QUIESCE_ABORT, NULL},
};
/* clang-format on */

const struct admin_route *admin_route_find(struct str path)
{
    for (const struct admin_route *route = routes; route < routes + COUNT_OF(routes); route++)
        if (str_is(path, route->path))
            return route;
    return NULL;
}

bool admin_request_read(const struct admin_route *route, const struct http_message *message,
                        struct admin_request *request, struct error *error)
{
    *request =
        (struct admin_request){.message = message, .op = route->op, .traits = route->traits, .quiesce = route->quiesce};
    if (message->body.len && route->op != OP_ASK_ONE) {
        request->json = json_parse(buf_str(&message->body), error);
        if (!request->json.ptr)
            return false;
    }
    return !route->read || route->read(request, error);
}

void admin_request_free(struct admin_request *request)
{
    free(request->version);
    free(request->adapter);
    free(request->path);
}
