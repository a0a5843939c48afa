/* The parts of vLLM's sync that its probes share, and so do the kinds that stand in front of its workers. */
#pragma once

#include "engines/kind.h"

extern const struct sync_calls vllm_sync;

/* `config` is the "vllm_config" of /server_info. */
void vllm_read_parallelism(struct engine *engine, struct str config);
enum step_verdict vllm_read_label(const struct step_context *context);

/* Each writes a member of the object that `out` has open. */
void vllm_put_init_info(const struct step_context *context, struct buf *out);
void vllm_put_update_info(const struct step_context *context, struct buf *out);
