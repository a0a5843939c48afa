/* How vLLM takes new weights. All of these routes exist only under VLLM_SERVER_DEV_MODE=1. */
#include "engines/vllm/sync.h"

#include "base/json/write.h"
#include "engines/extension.h"
#include "engines/refusal.h"
#include "engines/stamp.h"
#include "engines/vllm/releases.h"

#include <stdio.h>
#include <stdlib.h>

static uint32_t size_of(struct str parallel, const char *name)
{
    return MAX(json_count_or(json_get(parallel, name), 1), 1);
}

/* Every rank of a deployment knows the address of its first. A loopback address means something only with the host. */
static void name_deployment(struct engine *engine, struct str parallel)
{
    struct parallelism *found = &engine->found.parallelism;
    char *master = json_string_dup(json_get(parallel, "data_parallel_master_ip"));
    bool local = !master || str_starts(str_from(master), "127.") || strcmp(master, "localhost") == 0;
    snprintf(found->deployment, sizeof found->deployment, "%s:%u", local ? engine->given.http.endpoint.host : master,
             json_count_or(json_get(parallel, "data_parallel_rpc_port"), 0));
    free(master);
}

/* A dense model's ranks may each call themselves a deployment of one. They still add their index to a rank offset. */
void vllm_read_parallelism(struct engine *engine, struct str config)
{
    struct parallelism *found = &engine->found.parallelism;
    struct str parallel = json_get(config, "parallel_config");
    found->lacks_transfer_engine = json_type_of(json_get(config, "weight_transfer_config")) == JSON_NULL;
    if (!json_given(json_get(parallel, "tensor_parallel_size")))
        return;
    found->gpus_per_rank = size_of(parallel, "tensor_parallel_size") * size_of(parallel, "pipeline_parallel_size") *
                           size_of(parallel, "prefill_context_parallel_size");
    found->deployment_ranks = size_of(parallel, "data_parallel_size");
    found->ranks = json_is_true(json_get(parallel, "data_parallel_external_lb")) ? 1
                   : json_is_true(json_get(parallel, "data_parallel_hybrid_lb"))
                       ? size_of(parallel, "data_parallel_size_local")
                       : found->deployment_ranks;
    found->first_rank = json_count_or(json_get(parallel, "data_parallel_index"),
                                      json_count_or(json_get(parallel, "data_parallel_rank"), 0));
    if (found->ranks < found->deployment_ranks || found->first_rank)
        name_deployment(engine, parallel);
    found->lockstep = found->ranks < found->deployment_ranks && !str_is(json_get(parallel, "is_moe_model"), "false");
}

enum step_verdict vllm_read_label(const struct step_context *context)
{
    stamp_see(context->engine, json_get(context->json, "weight_version"));
    return STEP_NEXT;
}

static enum step_verdict read_dev_mode(const struct step_context *context)
{
    int status = context->status;
    context->engine->capabilities.admin = status == 401 || status == 403   ? ADMIN_OTHER_KEY
                                          : status == 404 || status == 501 ? ADMIN_MISSING
                                                                           : ADMIN_OPEN;
    return status == 200 || context->engine->capabilities.admin != ADMIN_OPEN ? STEP_NEXT : step_refused(context);
}

/* With its ranks known, ask for the size of one: the total counts a whole deployment. */
static bool ask_size(const struct step_context *context, struct admin_call *call)
{
    if (context->engine->capabilities.parallelism.ranks)
        buf_add_text(&call->target, "?include_dp=false");
    return true;
}

static enum step_verdict read_size(const struct step_context *context)
{
    struct parallelism *told = &context->engine->capabilities.parallelism;
    uint32_t *size = told->ranks ? &told->gpus_per_rank : &told->gpus;
    *size = json_count_or(json_get(context->json, "world_size"), *size);
    return STEP_NEXT;
}

static bool ask_pause(const struct step_context *context, struct admin_call *call)
{
    /* Our requests have drained, and `wait` spares any others. Kept ones compute their context again. */
    buf_add_text(&call->target, context->task->freezes ? "?mode=keep&clear_cache=true" : "?mode=wait&clear_cache=true");
    return step_if_to_pause(context, call);
}

static bool ask_reload(const struct step_context *context, struct admin_call *call)
{
    json_open_object(&call->body, NULL);
    json_put_text(&call->body, "method", "reload_weights");
    json_open_object(&call->body, "kwargs");
    json_put_text(&call->body, "weights_path", context->task->request->path);
    buf_add_text(&call->body, "}}");
    return true;
}

static void put_packing(const struct step_context *context, bool in_init, struct buf *out)
{
    const struct sync_request *request = context->task->request;
    if (!request->packed || engine_can(context->engine, CAN_PACK_IN_INIT) != in_init)
        return;
    json_put_bool(out, "packed", true);
    json_put_int(out, "packed_buffer_size_bytes", (int64_t)request->buffer_bytes);
}

void vllm_put_init_info(const struct step_context *context, struct buf *out)
{
    const struct sync_task *task = context->task;
    json_open_object(out, "init_info");
    if (task->group->unique_id) {
        json_put_text(out, "nccl_unique_id_b64", task->group->unique_id);
    } else {
        json_put_text(out, "master_address", task->group->master_address);
        json_put_int(out, "master_port", task->group->master_port);
    }
    json_put_int(out, "rank_offset", task->rank_offset);
    json_put_int(out, "world_size", task->world_size);
    put_packing(context, true, out);
    json_close_object(out);
}

void vllm_put_update_info(const struct step_context *context, struct buf *out)
{
    const struct bucket *bucket = context->task->bucket;
    json_open_object(out, "update_info");
    json_put_raw(out, "names", buf_str(&bucket->names));
    json_put_raw(out, "dtype_names", buf_str(&bucket->dtypes));
    json_put_raw(out, "shapes", buf_str(&bucket->shapes));
    put_packing(context, false, out);
    json_close_object(out);
}

static bool ask_init(const struct step_context *context, struct admin_call *call)
{
    json_open_object(&call->body, NULL);
    vllm_put_init_info(context, &call->body);
    json_close_object(&call->body);
    return true;
}

static bool ask_update(const struct step_context *context, struct admin_call *call)
{
    json_open_object(&call->body, NULL);
    vllm_put_update_info(context, &call->body);
    json_close_object(&call->body);
    return true;
}

static bool ask_reset(const struct step_context *context, struct admin_call *call)
{
    if (context->task->freezes)
        buf_add_text(&call->target, "?reset_running_requests=true");
    return true;
}

static enum step_verdict read_reset(const struct step_context *context)
{
    return step_read_success(context) == STEP_NEXT ? STEP_NEXT : STEP_AGAIN; /* It refuses while blocks are held. */
}

static bool ask_label(const struct step_context *context, struct admin_call *call)
{
    json_open_object(&call->body, NULL);
    json_put_text(&call->body, "new_version", context->task->request->version);
    json_close_object(&call->body);
    return true;
}

/* Any process takes a label. Only one that is still paused is the process that was given the weights. */
static enum step_verdict read_still_paused(const struct step_context *context)
{
    if (!str_is(json_get(context->json, "is_paused"), "false"))
        return STEP_NEXT;
    error_set(context->error, "it is no longer paused, so it has restarted, or someone else has resumed it");
    return STEP_FAILED;
}

/* Closing an update that is not open raises, and a vLLM of several workers may then misread their next answers. */
static bool if_left_open(const struct step_context *context, struct admin_call *call)
{
    (void)call;
    return context->task->was_left_open;
}

static bool ask_rpc(const struct step_context *context, struct admin_call *call)
{
    enum collective_call which = (enum collective_call)context->step->tag;
    struct str method = extension_method(context->task, which);
    if (!method.ptr)
        return false;
    json_open_object(&call->body, NULL);
    json_put_raw(&call->body, "method", method);
    extension_put_arguments(context->task, which, &call->body);
    json_close_object(&call->body);
    return true;
}

/* A method fails by raising. One that returns False instead, which arrives as text, is heard too. */
static enum step_verdict read_results(const struct step_context *context)
{
    for (struct str rest = json_elements(json_get(context->json, "results")), result; json_next(&rest, NULL, &result);)
        if (json_string_is(result, "False") || str_is(result, "false") || str_is(json_get(result, "success"), "false"))
            return step_refused(context);
    return context->status / 100 == 2 ? STEP_NEXT : step_read_change(context);
}

#define RPC(call)                                \
    [call] = STEPS({.target = "/collective_rpc", \
                    .ask = ask_rpc,              \
                    .read = read_results,        \
                    .any_status = true,          \
                    .tag = (call),               \
                    .resend = RESEND_NEVER})

#define CLOSE_OLD_UPDATE                                                                       \
    {                                                                                          \
        .target = "/finish_weight_update", .body = "{}", .ask = if_left_open, .optional = true \
    }

const struct sync_calls vllm_sync = {
    .check = STEPS({.target = "/is_paused", .read = read_dev_mode, .any_status = true}),
    .measure = STEPS({.target = "/get_world_size", .ask = ask_size, .read = read_size, .optional = true}),
    .pause = STEPS({.target = "/pause", .body = "{}", .ask = ask_pause, .read = step_read_change, .any_status = true}),
    .reload = STEPS(CLOSE_OLD_UPDATE, {.target = "/collective_rpc",
                                       .ask = ask_reload,
                                       .read = step_read_change,
                                       .any_status = true,
                                       .resend = RESEND_IF_BUSY}),
    .native =
        (const struct admin_step *const[COLLECTIVE_CALLS]){
            [COLLECTIVE_JOIN] = STEPS(CLOSE_OLD_UPDATE,
                                      {.target = "/shutdown_weight_transfer_engine",
                                       .body = "{}",
                                       .ask = step_if_in_a_group,
                                       .optional = true},
                                      {.target = "/init_weight_transfer_engine",
                                       .ask = ask_init,
                                       .read = step_read_change,
                                       .any_status = true,
                                       .resend = RESEND_NEVER}),
            [COLLECTIVE_START] = STEPS({.target = "/start_weight_update",
                                        .body = "{}",
                                        .read = step_read_change_if_present,
                                        .any_status = true,
                                        .resend = RESEND_NEVER}),
            [COLLECTIVE_BUCKET] = STEPS({.target = "/update_weights",
                                         .ask = ask_update,
                                         .read = step_read_change,
                                         .any_status = true,
                                         .resend = RESEND_NEVER}),
            [COLLECTIVE_FINISH] = STEPS({.target = "/finish_weight_update",
                                         .body = "{}",
                                         .read = step_read_if_present,
                                         .any_status = true,
                                         .resend = RESEND_NEVER}),
            [COLLECTIVE_LEAVE] = STEPS({.target = "/shutdown_weight_transfer_engine", .body = "{}", .optional = true}),
        },
    .extension = (const struct admin_step *const[COLLECTIVE_CALLS]){RPC(COLLECTIVE_JOIN), RPC(COLLECTIVE_START),
                                                                    RPC(COLLECTIVE_BUCKET), RPC(COLLECTIVE_FINISH),
                                                                    RPC(COLLECTIVE_LEAVE)},
    .flush = STEPS({.target = "/reset_prefix_cache", .body = "{}", .ask = ask_reset, .read = read_reset}),
    .verify =
        STEPS({.target = "/update_weight_version", .ask = ask_label, .read = step_read_if_present, .any_status = true},
              {.target = "/is_paused", .read = read_still_paused}),
    .resume = STEPS({.target = "/resume", .body = "{}", .ask = step_if_paused_by_us},
                    {.target = "/weight_info", .read = vllm_read_label, .optional = true}),
    .group_kind = "vllm",
    .may_take_unique_id = true,
    .limits_unpacked_dtypes = true,
    .hindrance = vllm_hindrance,
};
