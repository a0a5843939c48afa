/* What vLLM's files share with each other, and with the kinds that stand in front of its workers. */
#pragma once

#include "engines/engine.h"

extern const struct release_table vllm_releases;
extern const struct admin_step vllm_describe_steps[], vllm_poll_steps[];
extern const struct sync_calls vllm_sync;

const struct hindrance *vllm_hindrance(const struct engine *engine, enum hindered what);

/* Each of these is a step's `put`. */
void vllm_put_init_info(const struct step_context *context, struct buf *out);
void vllm_put_update_info(const struct step_context *context, struct buf *out);

const char *vllm_why_not_resumed(const struct capabilities *capabilities, enum resumption what);

/* `info` is its answer to /server_info. */
void vllm_read_runner(struct capabilities *capabilities, struct str info);

/* These are the `when` and the readers of the steps that try its chats. */
bool vllm_if_it_may_derender(const struct step_context *context);
enum step_verdict vllm_read_derendering(const struct step_context *context);
enum step_verdict vllm_read_rendered_chat(const struct step_context *context);
enum step_verdict vllm_read_rendered_tools(const struct step_context *context);
