/* What SGLang's files share with each other. */
#pragma once

#include "engines/engine.h"

extern const struct release_table sglang_releases;
extern const struct sync_calls sglang_sync;

const struct hindrance *sglang_hindrance(const struct engine *engine, enum hindered what);
struct nccl_needs sglang_nccl_needs(const struct engine *engine);

/* These members make the step that reads its label. */
#define SGLANG_GET_LABEL .target = "", .query = sglang_add_label_route, .read_any = sglang_read_label
void sglang_add_label_route(const struct step_context *context, struct buf *target);
enum step_verdict sglang_read_label(const struct step_context *context);

/* These make the step that tries its admin key. Every release guards this GET as it guards updates. */
#define SGLANG_TRY_KEY .target = "/hicache/storage-backend", .read_any = sglang_read_access
enum step_verdict sglang_read_access(const struct step_context *context);

/* A `read` for /server_info. */
enum step_verdict sglang_read_admin_key(const struct step_context *context);

/* It answers an admin call with 403 for the first reason, and with 401 for the second. */
extern const struct hindrance sglang_no_admin_key, sglang_other_admin_key;

/* Which of those, if either, keeps it from taking updates. */
const struct hindrance *sglang_key_hindrance(const struct engine *engine);

/* A sync asks again, since the engine may have been restarted with a key since it was described. */
extern const struct admin_step sglang_check_steps[];

const char *sglang_why_not_resumed(const struct capabilities *capabilities, enum resumption what);

/* `info` is its answer to /server_info. The other two are the `when` and the `read` of a step for /model_info. */
void sglang_read_chat_flags(struct capabilities *capabilities, struct str info);
bool sglang_if_chats_may_resume(const struct step_context *context);
enum step_verdict sglang_read_model_type(const struct step_context *context);
