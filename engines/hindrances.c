#include "engines/hindrances.h"

#include "engines/fleet.h"

static const struct hindrance no_admin_key = {
    "it has no admin key, and without one this release refuses weight updates, pauses, memory release and LoRA loads; "
    "generation, aborts and flushes need none",
    "start SGLang with --admin-api-key KEY, and set TAILGATE_ENGINE_TOKEN to the same KEY"};
static const struct hindrance other_admin_key = {
    "its admin key is not TAILGATE_ENGINE_TOKEN, so it refuses weight updates, pauses, flushes and aborts",
    "make --admin-api-key, and --api-key if it has one, equal to TAILGATE_ENGINE_TOKEN"};
static const struct hindrance other_key = {
    "it refuses admin calls that lack its key",
    "set TAILGATE_ENGINE_TOKEN to the engine's --api-key, or to the key of the proxy in front of it"};
static const struct hindrance no_dev_mode = {"it has no routes for weight syncs, pauses or aborts",
                                             "start vLLM with VLLM_SERVER_DEV_MODE=1 in its environment"};
static const struct hindrance no_transfer_engine = {"it takes new weights only from disk",
                                                    "for NCCL, add --weight-transfer-config '{\"backend\":\"nccl\"}'"};
static const struct hindrance pipeline_stages = {
    "its pipeline stages would take the same ranks, so it takes new weights only from disk",
    "for NCCL, start it without --pp-size"};
static const struct hindrance plain_data_parallelism = {
    "with dp_size over 1 and no DP attention, it takes new weights only from disk",
    "for NCCL, run a server for each rank instead of --dp-size"};
static const struct hindrance no_flush_while_paused = {
    "its release is not known to flush its cache while requests wait in it, so the mode keep works as carry",
    "for the mode keep, use a known release from SGLang 0.5.21 on"};
static const struct hindrance lora_hides_weights = {
    "with LoRA enabled, its release cannot reload a checkpoint from disk",
    "start it without --enable-lora, or use vLLM 0.28 or later"};
static const struct hindrance draft_is_reloaded = {
    "it loads a checkpoint from disk into its draft model too, which can fail, or slow its speculation",
    "sync it by NCCL, which leaves the draft model alone"};

const struct hindrance *hindrance_behind_status(const struct engine *engine, int status)
{
    if (status != 401 && status != 403)
        return NULL;
    if (engine->capabilities.kind != &kind_sglang)
        return &other_key;
    return status == 403 ? &no_admin_key : &other_admin_key;
}

/* The engine's answer to a harmless admin call decides. Where it lacks the routes for that, its flags do. */
const struct hindrance *hindrance_to_syncs(const struct engine *engine)
{
    const struct capabilities *capabilities = &engine->capabilities;
    if (capabilities->admin == ADMIN_MISSING)
        return &no_dev_mode;
    if (capabilities->admin != ADMIN_UNTRIED)
        return capabilities->admin == ADMIN_OPEN
                   ? NULL
                   : hindrance_behind_status(engine, capabilities->admin == ADMIN_LOCKED ? 403 : 401);
    bool needs_key =
        release_is_known(capabilities->kind, capabilities->release) && !engine_can(engine, CAN_UPDATE_WITHOUT_KEY);
    return capabilities->admin_key == KEY_UNSET && needs_key                            ? &no_admin_key
           : capabilities->admin_key == KEY_SET && !engine->fleet->options.engine_token ? &other_admin_key
                                                                                        : NULL;
}

const struct hindrance *hindrance_to_joining(const struct engine *engine)
{
    const struct parallelism *told = &engine->capabilities.parallelism;
    return told->lacks_transfer_engine  ? &no_transfer_engine
           : told->stages_share_ranks   ? &pipeline_stages
           : told->replicas_share_ranks ? &plain_data_parallelism
                                        : NULL;
}

const struct hindrance *hindrance_to_keeping(const struct engine *engine)
{
    return engine->capabilities.kind->project == PROJECT_SGLANG && !engine_can(engine, CAN_FLUSH_WHILE_PAUSED)
               ? &no_flush_while_paused
               : NULL;
}

const struct hindrance *hindrance_to_disk_syncs(const struct engine *engine)
{
    return engine->capabilities.has_lora && !engine_can(engine, CAN_RELOAD_WITH_LORA) ? &lora_hides_weights : NULL;
}

const struct hindrance *hindrance_to_reloading(const struct engine *engine)
{
    return engine->capabilities.has_own_draft ? &draft_is_reloaded : NULL;
}
