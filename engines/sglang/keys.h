/* Finds out whether SGLang takes admin calls from tailgate, with calls that change nothing. */
#pragma once

#include "engines/kind.h"

/* Every release guards this GET as it guards updates. */
#define SGLANG_GUARDED_PAGE "/hicache/storage-backend"

/* A server that lacks that page is asked to end a group that does not exist. */
#define SGLANG_GUARDED_CALL "/destroy_weights_update_group"

/* A `read`, with `any_status`, for either of those. */
enum step_verdict sglang_read_access(const struct step_context *context);

/* A `read` for /server_info. */
enum step_verdict sglang_read_admin_key(const struct step_context *context);

/* It answers an admin call with 403 for the first reason, and with 401 for the second. */
extern const struct hindrance sglang_no_admin_key, sglang_other_admin_key;

/* Which of those, if either, keeps it from taking updates. */
const struct hindrance *sglang_key_hindrance(const struct engine *engine);

/* A sync asks again, since the engine may have been restarted with a key since it was described. */
extern const struct admin_step sglang_check_steps[];
