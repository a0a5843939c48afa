/*
 * How SGLang takes new weights. An update waits for the engine to be idle by itself, so only kept requests need a
 * pause. The flush that each update would make is off, because a refused one is fatal. The version travels with the
 * weights: a label that was set apart from them could land on a process that has restarted.
 */
#include "engines/sglang/sync.h"

#include "base/json/write.h"
#include "engines/refusal.h"
#include "engines/sglang/keys.h"
#include "engines/sglang/releases.h"
#include "engines/stamp.h"

void sglang_read_parallelism(struct engine *engine, struct str info)
{
    struct parallelism *found = &engine->found.parallelism;
    found->gpus = json_count_or(json_get(info, "tp_size"), 0);
    found->hosts = json_count_or(json_get(info, "nnodes"), 1);
    found->stages_share_ranks = json_count_or(json_get(info, "pp_size"), 1) > 1;
    found->replicas_share_ranks =
        json_count_or(json_get(info, "dp_size"), 1) > 1 && !json_is_true(json_get(info, "enable_dp_attention"));
    found->uses_cumem = json_is_true(json_get(info, "enable_symm_mem")) ||
                        json_string_is(json_get(info, "moe_a2a_backend"), "deepep_v2");
    found->pins_channels = json_is_true(json_get(info, "enable_deterministic_inference")) && found->gpus > 1;

    /* A model's own prediction layers are loaded from its checkpoint, and are trained with it. */
    struct str draft = json_get(info, "speculative_draft_model_path");
    engine->found.has_own_draft = json_given(json_get(info, "speculative_algorithm")) && json_given(draft) &&
                                  !str_equal(draft, json_get(info, "model_path"));
}

bool sglang_ask_for_label(const struct step_context *context, struct admin_call *call)
{
    label_ask(context->engine, call);
    return true;
}

enum step_verdict sglang_read_label(const struct step_context *context)
{
    if (context->status != 200)
        return context->status == 404 ? STEP_NEXT : step_refused(context);
    stamp_see(context->engine, label_in(context->engine, context->json));
    return STEP_NEXT;
}

static bool ask_reload(const struct step_context *context, struct admin_call *call)
{
    json_open_object(&call->body, NULL);
    json_put_text(&call->body, "model_path", context->task->request->path);
    json_put_text(&call->body, "weight_version", context->task->request->version);
    json_put_bool(&call->body, "flush_cache", false);
    json_close_object(&call->body);
    return true;
}

static bool ask_init(const struct step_context *context, struct admin_call *call)
{
    const struct sync_task *task = context->task;
    json_open_object(&call->body, NULL);
    json_put_text(&call->body, "master_address", task->group->master_address);
    json_put_int(&call->body, "master_port", task->group->master_port);
    json_put_int(&call->body, "rank_offset", task->rank_offset);
    json_put_int(&call->body, "world_size", task->world_size);
    json_put_text(&call->body, "group_name", task->group->name);
    json_put_text(&call->body, "backend", "nccl");
    json_close_object(&call->body);
    return true;
}

static bool ask_destroy(const struct step_context *context, struct admin_call *call)
{
    json_open_object(&call->body, NULL);
    json_put_text(&call->body, "group_name", context->engine->weights->group.name);
    json_close_object(&call->body);
    return context->engine->weights->group.name != NULL;
}

/* Without a selector, the releases that have one load the policy's tensors into the draft model too. */
static void put_selector(const struct step_context *context, struct buf *out)
{
    if (context->engine->capabilities.has_own_draft)
        json_put_text(out, "selector", "target");
}

static bool ask_begin(const struct step_context *context, struct admin_call *call)
{
    json_open_object(&call->body, NULL);
    put_selector(context, &call->body);
    json_close_object(&call->body);
    return true;
}

static bool ask_update(const struct step_context *context, struct admin_call *call)
{
    const struct sync_task *task = context->task;
    json_open_object(&call->body, NULL);
    json_put_raw(&call->body, "names", buf_str(&task->bucket->names));
    json_put_raw(&call->body, "dtypes", buf_str(&task->bucket->dtypes));
    json_put_raw(&call->body, "shapes", buf_str(&task->bucket->shapes));
    json_put_text(&call->body, "group_name", task->group->name);
    json_put_bool(&call->body, "flush_cache", false);
    put_selector(context, &call->body);
    if (task->request->packed)
        json_put_text(&call->body, "load_format", "flattened_bucket");
    if (task->is_last_bucket)
        json_put_text(&call->body, "weight_version", task->request->version);
    json_close_object(&call->body);
    return true;
}

/* Sets a label that no bucket carried. The call after this one fails on a process that has restarted. */
static bool ask_label(const struct step_context *context, struct admin_call *call)
{
    json_open_object(&call->body, NULL);
    json_put_text(&call->body, "new_version", context->task->request->version);
    json_put_bool(&call->body, "abort_all_requests", false);
    json_close_object(&call->body);
    return !context->task->label_sent;
}

static enum step_verdict read_flush(const struct step_context *context)
{
    if (context->status == 200)
        return STEP_NEXT;
    refusal_explain(context->engine, context->status, context->body, context->error);
    return context->status == 400 ? STEP_AGAIN : STEP_FAILED; /* It says 400 while anything runs. */
}

/*
 * SGLang looks for a checkpoint's files before it writes anything, and has a message for not finding them. The reply
 * holds a message for each data-parallel rank, and none from the other hosts of an engine that spans several.
 */
static bool found_no_checkpoint(const struct engine *engine, struct str json)
{
    struct buf message = {0};
    json_decode(json_get(json, "message"), &message);
    bool all = engine->capabilities.parallelism.hosts <= 1;
    for (const char *part = buf_text(&message); all && part; part = strstr(part + 1, " | "))
        all = str_starts(str_from(part + strspn(part, " |")), "Failed to get weights iterator");
    buf_free(&message);
    return all;
}

#define CLOSE_OLD_UPDATE                                                                            \
    {                                                                                               \
        .target = "/end_weight_update", .body = "{}", .ask = step_if_was_in_doubt, .optional = true \
    }
#define DESTROY_GROUP                                                                   \
    {                                                                                   \
        .target = "/destroy_weights_update_group", .ask = ask_destroy, .optional = true \
    }

/* This step opens or closes an update. Releases without those routes answer 404. */
#define BRACKET(route, ...)                                                                                 \
    {                                                                                                       \
        .target = (route), .read = step_read_change_if_present, .any_status = true, .resend = RESEND_NEVER, \
        __VA_ARGS__                                                                                         \
    }

const struct sync_calls sglang_sync = {
    .check = sglang_check_steps,
    /* `retract` frees the requests' memory, so that the flush works, and they compute their context again. */
    .pause = STEPS({.target = "/pause_generation",
                    .body = "{\"mode\":\"retract\"}",
                    .ask = step_if_to_pause,
                    .read = step_read_change,
                    .any_status = true}),
    .reload = STEPS(CLOSE_OLD_UPDATE, {.target = "/update_weights_from_disk",
                                       .ask = ask_reload,
                                       .read = step_read_change,
                                       .any_status = true,
                                       .resend = RESEND_IF_BUSY}),
    .native =
        (const struct admin_step *const[COLLECTIVE_CALLS]){
            [COLLECTIVE_JOIN] = STEPS(CLOSE_OLD_UPDATE, DESTROY_GROUP,
                                      {.target = "/init_weights_update_group",
                                       .ask = ask_init,
                                       .read = step_read_change,
                                       .any_status = true,
                                       .resend = RESEND_NEVER}),
            [COLLECTIVE_START] = STEPS(BRACKET("/begin_weight_update", .ask = ask_begin)),
            [COLLECTIVE_BUCKET] = STEPS({.target = "/update_weights_from_distributed",
                                         .ask = ask_update,
                                         .read = step_read_change,
                                         .any_status = true,
                                         .resend = RESEND_NEVER}),
            [COLLECTIVE_FINISH] = STEPS({.target = "/update_weight_version",
                                         .ask = ask_label,
                                         .read = step_read_if_present,
                                         .any_status = true,
                                         .resend = RESEND_NEVER},
                                        BRACKET("/end_weight_update", .body = "{}")),
            [COLLECTIVE_LEAVE] = STEPS(DESTROY_GROUP),
        },
    .flush = STEPS({.target = "/flush_cache", .body = "{}", .read = read_flush, .any_status = true}),
    .verify = STEPS({.target = "", .ask = sglang_ask_for_label, .read = sglang_read_label, .any_status = true}),
    .resume = STEPS({.target = "/continue_generation", .body = "{}", .ask = step_if_paused_by_us}),
    .group_kind = "sglang",
    .answers_before_receiving = true,
    .nccl_needs = sglang_nccl_needs,
    .hindrance = sglang_hindrance,
    .behind_401 = &sglang_other_admin_key,
    .behind_403 = &sglang_no_admin_key,
    .failed_before_loading = found_no_checkpoint,
    .pauses_only_to_freeze = true,
};
