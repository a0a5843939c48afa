/* The checks of `tailgate doctor`, each of which adds findings. */
#pragma once

#include "cli/config.h"
#include "cli/doctor/findings.h"

/* What the engines say of NCCL, for the check of this host's. */
struct fleet_nccl {
    bool wanted; /* Some engine is of a kind that can receive a broadcast. */

    /* The first release that an engine showed, and one that differs from it. Each is 0, or as from ncclGetVersion. */
    int release, other;
};

/* The first checks the engines that TAILGATE_ENGINES lists, and the second a fleet that comes from Dynamo. */
struct fleet_nccl doctor_check_engines(struct findings *findings, const struct fleet_options *options, bool pools);
struct fleet_nccl doctor_check_dynamo(struct findings *findings, const struct fleet_options *options);

/* `uncuttable_fix` is the advice for an engine of this kind whose own settings rule out cutting. */
void doctor_check_capabilities(struct findings *findings, const struct engine *engine, const char *uncuttable_fix);

/* `info` is the engine's /server_info. */
void doctor_check_vllm_speculation(struct findings *findings, const struct engine *engine, struct str info);
void doctor_check_sglang_speculation(struct findings *findings, const struct engine *engine, struct str info);

void doctor_check_redis(struct findings *findings, const struct store_options *store);
void doctor_check_state_folder(struct findings *findings, const char *folder);
void doctor_check_limits(struct findings *findings);
void doctor_check_nccl(struct findings *findings, const struct sender_settings *sender, struct fleet_nccl fleet);
