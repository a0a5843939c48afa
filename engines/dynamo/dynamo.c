/*
 * A vLLM worker of Dynamo, in its two admin dialects: vLLM's own routes, and those of the worker's system port.
 *
 * The system port answers a failure with 200 too. It takes an update only while it is paused, and a new process is
 * not. So a version is given by an update call, never by set_weight_version: a worker that has restarted refuses it.
 *
 * No method is called on the chance that it works: vLLM 0.31, which Dynamo 1.6 runs, stops reading its ranks' answers
 * at the first failure, and takes the rest for answers to the next call. It has no method that leaves a group.
 */
#include "base/json/write.h"
#include "engines/dynamo/system_port.h"
#include "engines/dynamo/worker_list.h"
#include "engines/extension.h"
#include "engines/refusal.h"
#include "engines/stamp.h"
#include "engines/vllm/vllm.h"

/* A worker has the first label while vLLM's update is open, and the second in the rest of an update. */
#define LABELLED(version) "\"weight_version\":\"" version "\",\"reset_prefix_cache\":false"

static bool reports_failure(struct str json)
{
    return !json_string_is(json_get(json, "status"), "ok");
}

static enum step_verdict read_status(const struct step_context *context)
{
    return reports_failure(context->json) ? step_refused(context) : STEP_NEXT;
}

/* A `read_any` for a call that changes nothing if the port turns it away. */
static enum step_verdict read_change(const struct step_context *context)
{
    return context->status / 100 == 2 ? read_status(context) : step_read_change(context);
}

static struct str find_label(const struct engine *engine, struct str json)
{
    (void)engine;
    struct str version = json_get(json, "version");
    bool declared = json_given(version) &&
                    (json_is_true(json_get(json, "version_declared")) || !json_string_is(version, "initial"));
    return reports_failure(json) ? STR_NONE : declared ? version : STR("\"" ENGINE_FIRST_LABEL "\"");
}

static enum step_verdict read_version(const struct step_context *context)
{
    stamp_see(context->engine, find_label(context->engine, context->json));
    return read_status(context);
}

static bool if_left_open(const struct step_context *context)
{
    return step_if_was_in_doubt(context) && strcmp(context->engine->weights->last_stamp, OPEN) == 0;
}

static bool is_the_routes_own(struct str key)
{
    return json_string_is(key, "engine_rpc") || json_string_is(key, "weight_version") ||
           json_string_is(key, "allow_unpaused") || json_string_is(key, "reset_prefix_cache");
}

static enum step_verdict read_extension_fits(const struct step_context *context)
{
    for (int call = 0; call < COLLECTIVE_CALLS; call++) {
        struct str given = context->task->request->extension[call];
        if (json_first(json_get(given, "args")).ptr) {
            error_set(context->error, "Dynamo's system port passes only keyword arguments: give %s kwargs, not args",
                      extension_call_name(call));
            return STEP_FAILED;
        }
        for (struct str rest = json_members(json_get(given, "kwargs")), key, value; json_next(&rest, &key, &value);) {
            if (is_the_routes_own(key)) {
                error_set(context->error, "Dynamo's system port keeps the argument %.*s for itself", STR_ARG(key));
                return STEP_FAILED;
            }
        }
    }
    return read_status(context);
}

static void put_pause(const struct step_context *context, struct buf *out)
{
    json_put_text(out, "mode", context->task->freezes ? "keep" : "wait");
    json_put_bool(out, "clear_cache", true);
}

static void put_path(const struct step_context *context, struct buf *out)
{
    json_put_text(out, "model_path", context->task->request->path);
}

static void put_label(const struct step_context *context, struct buf *out)
{
    json_put_text(out, "weight_version", context->task->request->version);
}

/* The method's keyword arguments are members of the body itself. */
static void put_extension(const struct step_context *context, struct buf *out)
{
    struct buf arguments = {0};
    json_open_object(&arguments, NULL);
    extension_put_arguments(context, &arguments);
    json_close_object(&arguments);
    struct str kwargs = json_members(json_get(buf_str(&arguments), "kwargs"));
    json_put_raw(out, "engine_rpc", extension_method(context));
    if (kwargs.len)
        json_put_raw(out, NULL, kwargs);
    buf_free(&arguments);
}

/* clang-format off */
#define POST_ONCE(route, text) .target = (route), .body = (text), .read = read_status, .resend = RESEND_NEVER
#define EXTENSION(call, route, text) \
    [call] = STEPS({POST_ONCE(route, text), .when = extension_has_call, .put = put_extension, .tag = (call)})
#define FINISH "{\"engine_rpc\":\"finish_weight_update\"," LABELLED(UNFINISHED) "}"
#define CLOSE_OLD_UPDATE {.target = UPDATE, .body = FINISH, .when = if_left_open, .optional = true}
#define GET_VERSION {.target = GET_LABEL, .body = "{}", .read = read_version}

static const struct sync_calls system_sync = {
    .check = STEPS({.target = "/engine/liveness_probe", .body = "{}", .read = read_extension_fits}),
    .pause = STEPS({.target = "/engine/pause_generation", .put = put_pause, .read_any = read_change}),
    .reload = STEPS(CLOSE_OLD_UPDATE,
                     {.target = "/engine/update_weights_from_disk", .body = "{\"weight_version\":\"" UNFINISHED "\"}",
                      .put = put_path, .read_any = read_change, .resend = RESEND_IF_BUSY}),
    .native = (const struct admin_step *const[COLLECTIVE_CALLS]){
        [COLLECTIVE_JOIN] = STEPS(
            CLOSE_OLD_UPDATE,
            {POST_ONCE(JOIN_GROUP, "{\"engine_rpc\":\"init_weight_transfer_engine\"}"), .put = vllm_put_init_info}),
        [COLLECTIVE_START] = STEPS({POST_ONCE(UPDATE, "{\"engine_rpc\":\"start_weight_update\"," LABELLED(OPEN) "}")}),
        [COLLECTIVE_BUCKET] = STEPS(
            {POST_ONCE(UPDATE, "{\"engine_rpc\":\"update_weights\"," LABELLED(OPEN) "}"), .put = vllm_put_update_info}),
        [COLLECTIVE_FINISH] = STEPS({POST_ONCE(UPDATE, FINISH)}),
    },
    .extension = (const struct admin_step *const[COLLECTIVE_CALLS]){
        EXTENSION(COLLECTIVE_JOIN, JOIN_GROUP, "{}"),
        EXTENSION(COLLECTIVE_START, UPDATE, "{" LABELLED(UNFINISHED) "}"),
        EXTENSION(COLLECTIVE_BUCKET, UPDATE, "{" LABELLED(UNFINISHED) "}"),
        EXTENSION(COLLECTIVE_FINISH, UPDATE, "{" LABELLED(UNFINISHED) "}"),
        EXTENSION(COLLECTIVE_LEAVE, LEAVE_GROUP, "{}"),
    },
    .flush = STEPS({.target = "/engine/flush_cache", .body = "{}", .read = read_status}),
    .verify = STEPS({.target = UPDATE, .body = "{\"engine_rpc\":\"check_health\",\"reset_prefix_cache\":false}",
                      .put = put_label, .read = read_status}, /* Every vLLM worker has this method, which does nothing. */
                     GET_VERSION),
    .resume = STEPS({.target = "/engine/resume_generation", .body = "{}", .read = read_status}, GET_VERSION),
    .group_kind = "vllm",
    .may_take_unique_id = true,
    .limits_unpacked_dtypes = true,
    .lost_join_text = "Dynamo ends a worker that has not joined its group in DYN_RL_INIT_WEIGHTS_TIMEOUT_S, by default 30 s",
};

/* The frontend's /inference/v1/generate is left out: it ignores the pin, and does not say who answered. */
#define THROUGH_THE_FRONTEND \
    .routes = DYNAMO_ROUTES, .generation = &generation_dynamo, .stamp_is_label = true, \
    .paused_text = "someone else paused it"

const struct engine_kind kind_dynamo = {
    .name = "dynamo",
    .poll = STEPS({.target = "/engine/liveness_probe", .body = "{}", .read = read_status},
                   {.target = "/engine/resume_generation", .body = "{}", .when = step_if_perhaps_left_paused, .read = read_status},
                   GET_VERSION),
    .sync = &system_sync,
    .translate = system_port_translate,
    .reports_failure = reports_failure,
    .label_step = STEPS(GET_VERSION),
    .label_in = find_label,
    .updates_only_while_paused = true,
    THROUGH_THE_FRONTEND,
};

const struct engine_kind kind_dynamo_vllm = {
    .name = "dynamo-vllm",
    .releases = &vllm_releases,
    .describe = vllm_describe_steps,
    .poll = vllm_poll_steps,
    .sync = &vllm_sync,
    THROUGH_THE_FRONTEND,
};
/* clang-format on */
