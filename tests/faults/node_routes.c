/* The admin routes of vLLM and SGLang, and a worker extension, as far as a sync depends on them. */
#include "tests/faults/node.h"

#include <stdio.h>

/* The arguments are those of wire_reply(), after the call. */
#define ANSWER(...) (wire_reply(call, __VA_ARGS__), true)
#define SUCCESS ANSWER(200, "{\"success\":true}")
#define REFUSAL(why) ANSWER(node->dialect == SGLANG ? 400 : 500, "{\"success\":false,\"message\":\"" why "\"}")

static bool say_yes(struct node *node, struct http_call *call)
{
    (void)node;
    return ANSWER(200, "{}");
}

static bool models(struct node *node, struct http_call *call)
{
    return ANSWER(200, "{\"data\":[{\"owned_by\":\"%s\",\"max_model_len\":8192}]}",
                  node->dialect == VLLM ? "vllm" : "sglang");
}

static uint32_t first_rank(const struct node *node)
{
    return node->twin ? (uint32_t)node->index : 0;
}

static bool vllm_info(struct node *node, struct http_call *call)
{
    return ANSWER(200,
                  "{\"vllm_config\":{\"scheduler_config\":{\"max_num_seqs\":%u},\"parallel_config\":{"
                  "\"tensor_parallel_size\":%u,\"data_parallel_size\":%u,\"data_parallel_rank\":%u,"
                  "\"data_parallel_external_lb\":%s,\"is_moe_model\":true}}}",
                  node->slots, node->gpus_per_rank, node->twin ? 2 : node->ranks, first_rank(node),
                  node->twin ? "true" : "false");
}

static bool vllm_metrics(struct node *node, struct http_call *call)
{
    return ANSWER(200, "vllm:num_requests_running{engine=\"%u\"} 0\n%s", first_rank(node),
                  node->ranks > 1 ? "vllm:num_requests_running{engine=\"1\"} 0\n" : "");
}

static bool vllm_release(struct node *node, struct http_call *call)
{
    (void)node;
    return ANSWER(200, "{\"version\":\"0.35.0\"}");
}

static bool vllm_size(struct node *node, struct http_call *call)
{
    uint32_t ranks = strstr(buf_text(&call->target), "include_dp=false") ? 1 : node->twin ? 2 : node->ranks;
    return ANSWER(200, "{\"world_size\":%u}", ranks * node->gpus_per_rank);
}

static bool sglang_info(struct node *node, struct http_call *call)
{
    return ANSWER(
        200,
        "{\"version\":\"1.0.1\",\"tp_size\":%u,\"dp_size\":%u,\"enable_dp_attention\":true,\"max_running_requests\":%u,"
        "\"incremental_streaming_output\":true}",
        node->ranks * node->gpus_per_rank, node->ranks, node->slots);
}

static bool is_paused(struct node *node, struct http_call *call)
{
    return ANSWER(200, "{\"is_paused\":%s}", node->pause == RUNS ? "false" : "true");
}

static bool is_ready(struct node *node, struct http_call *call)
{
    return ANSWER(node->pause == RUNS ? 200 : 503, "{}");
}

static bool show_label(struct node *node, struct http_call *call)
{
    return ANSWER(200, "{\"weight_version\":\"%s\"}", node->label);
}

static void take_label(struct node *node, struct str label)
{
    if (label.ptr)
        snprintf(node->label, sizeof node->label, "%.*s", (int)label.len - 2, label.ptr + 1);
}

static bool set_label(struct node *node, struct http_call *call)
{
    take_label(node, json_get(call->json, "new_version"));
    return SUCCESS;
}

/* The cache is left alone, so that only the flush stands between it and a token. */
static bool pause_node(struct node *node, struct http_call *call)
{
    node->pause = strstr(buf_text(&call->target), "mode=wait") && node->pause != FREEZES ? FINISHES : FREEZES;
    list_append(&node->pausing, &call->node_link);
    return true;
}

static bool resume(struct node *node, struct http_call *call)
{
    node->pause = RUNS;
    return SUCCESS;
}

static bool flush(struct node *node, struct http_call *call)
{
    bool forced = node->dialect == VLLM ? strstr(buf_text(&call->target), "reset_running_requests=true") != NULL
                                        : node->pause == FREEZES;
    if (node->generations.count && !forced)
        return ANSWER(node->dialect == VLLM ? 200 : 400, "{\"success\":false}");
    node->cached = NO_WEIGHTS;
    return SUCCESS;
}

static bool reload(struct node *node, struct http_call *call)
{
    int weights = trainer_checkpoint_at(node->dialect == VLLM ? json_get(json_get(call->json, "kwargs"), "weights_path")
                                                              : json_get(call->json, "model_path"));
    for (size_t i = 0; i < BUCKETS; i++)
        node->parts[i] = weights;
    take_label(node, json_get(call->json, "weight_version"));
    return SUCCESS;
}

static struct str arguments_of(const struct http_call *call)
{
    const char *const wrappers[] = {"init_info", "update_info", "kwargs"};
    for (size_t i = 0; i < COUNT_OF(wrappers); i++)
        if (json_get(call->json, wrappers[i]).ptr)
            return json_get(call->json, wrappers[i]);
    return call->json;
}

/* An engine may hear that the sender has aborted, or wait for ever. */
static bool wait_in(const struct collective *group, struct node *node, struct http_call *call)
{
    return group->aborted && group->abort_is_heard && REFUSAL("the collective was aborted");
}

static void take_ranks(struct collective *group, const struct node *node, struct str arguments)
{
    int64_t offset = 0;
    json_to_i64(json_get(arguments, "rank_offset"), &offset);
    for (uint32_t gpu = 0; gpu < node->ranks * node->gpus_per_rank; gpu++) {
        int64_t rank = offset + first_rank(node) * node->gpus_per_rank + gpu;
        if (rank < 1 || rank >= group->world_size || group->ranks >> rank & 1 ||
            json_count_or(json_get(arguments, "world_size"), 0) != group->world_size)
            violation("node %zu was given the rank %lld, which is taken, or not in the plan's world of %u", node->index,
                      (long long)rank, group->world_size);
        else
            group->ranks |= UINT64_C(1) << rank;
    }
    group->awaited[node->index] = 0;
}

static bool join(struct node *node, struct http_call *call)
{
    struct str arguments = arguments_of(call);
    struct collective *group = trainer_group_at(json_count_or(json_get(arguments, "master_port"), 0));
    if (!call->made++) {
        take_ranks(group, node, arguments);
        later(0, nodes_poke, NULL);
    }
    if (group->ranks != (UINT64_C(1) << group->world_size) - 1)
        return wait_in(group, node, call);
    node->group = group;
    return SUCCESS;
}

static bool leave(struct node *node, struct http_call *call)
{
    node->group = NULL;
    return SUCCESS;
}

static bool open_update(struct node *node, struct http_call *call)
{
    if (node->update_open || !node->group)
        return REFUSAL("an update is open, or there is no group");
    node->update_open = true;
    return SUCCESS;
}

static bool close_update(struct node *node, struct http_call *call)
{
    if (!node->update_open)
        return REFUSAL("no update is open");
    node->update_open = false;
    return SUCCESS;
}

/* It ends when the sender and every member are in the same broadcast. */
static bool receive(struct node *node, struct http_call *call)
{
    struct collective *group = node->group;
    if (!group || (!node->update_open && *call->name == '/'))
        return REFUSAL("there is no group, or no update is open");
    if (!call->made++) {
        group->awaited[node->index]++;
        later(0, nodes_poke, NULL);
    }
    bool all_there = group->sent == group->awaited[node->index];
    for (size_t i = 0; i < node_count; i++)
        all_there &= group->awaited[i] >= group->sent;
    if (!all_there)
        return wait_in(group, node, call);
    char name[16];
    snprintf(name, sizeof name, "w%u", (uint8_t)group->bucket);
    if (!json_string_is(json_first(json_get(arguments_of(call), "names")), name))
        violation("node %zu was told to expect another bucket than %s", node->index, name);
    node->parts[group->bucket] = group->weights;
    take_label(node, json_get(call->json, "weight_version"));
    return SUCCESS;
}

static const struct node_route routes[] = {
    {"/health", say_yes, VLLM, AT_ONCE},
    {"/is_paused", is_paused, VLLM, AT_ONCE},
    {"/weight_info", show_label, VLLM, AT_ONCE},
    {"/metrics", vllm_metrics, VLLM, AT_ONCE},
    {"/model_info", show_label, SGLANG, AT_ONCE},
    {"/ready", is_ready, SGLANG, AT_ONCE},
    {"/v1/completions", node_generate, VLLM | SGLANG, AT_ONCE},
    {"/v1/models", models, VLLM | SGLANG, AT_ONCE},

    {"/server_info", vllm_info, VLLM, AT_ONCE},
    {"/version", vllm_release, VLLM, AT_ONCE},
    {"/get_world_size", vllm_size, VLLM, AT_ONCE},
    {"/abort_requests", node_abort, VLLM, AT_ONCE},
    {"/pause", pause_node, VLLM, IN_TURN},
    {"/resume", resume, VLLM, IN_TURN},
    {"/reset_prefix_cache", flush, VLLM, IN_TURN},
    {"/update_weight_version", set_label, VLLM | SGLANG, IN_TURN},
    {"reload_weights", reload, VLLM, LOADS},
    {"/init_weight_transfer_engine", join, VLLM, IN_TURN},
    {"/start_weight_update", open_update, VLLM, IN_TURN},
    {"/update_weights", receive, VLLM, LOADS},
    {"/finish_weight_update", close_update, VLLM, IN_TURN},
    {"/shutdown_weight_transfer_engine", leave, VLLM, IN_TURN},

    {"own_init", join, VLLM, IN_TURN},
    {"own_start", say_yes, VLLM, IN_TURN},
    {"own_update", receive, VLLM, LOADS},
    {"own_finish", say_yes, VLLM, IN_TURN},
    {"own_destroy", leave, VLLM, IN_TURN},

    {"/server_info", sglang_info, SGLANG, AT_ONCE},
    {"/hicache/storage-backend", say_yes, SGLANG, AT_ONCE},
    {"/generate", node_generate, SGLANG, AT_ONCE},
    {"/abort_request", node_abort, SGLANG, AT_ONCE},
    {"/pause_generation", pause_node, SGLANG, IN_TURN},
    {"/continue_generation", resume, SGLANG, IN_TURN},
    {"/flush_cache", flush, SGLANG, IN_TURN},
    {"/update_weights_from_disk", reload, SGLANG, LOADS},
    {"/init_weights_update_group", join, SGLANG, IN_TURN},
    {"/begin_weight_update", open_update, SGLANG, IN_TURN},
    {"/update_weights_from_distributed", receive, SGLANG, LOADS},
    {"/end_weight_update", close_update, SGLANG, IN_TURN},
    {"/destroy_weights_update_group", leave, SGLANG, IN_TURN},
};

const struct node_route *node_route_of(const struct http_call *call)
{
    for (const struct node_route *route = routes; route < routes + COUNT_OF(routes); route++)
        if (route->dialects & call->node->dialect && strcmp(route->name, call->name) == 0)
            return route;
    return NULL;
}
