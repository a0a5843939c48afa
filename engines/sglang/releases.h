/* What each release of SGLang can do, and what its release or its flags rule out for weight syncs. */
#pragma once

#include "engines/engine.h"

extern const struct release_table sglang_releases;

const struct hindrance *sglang_hindrance(const struct engine *engine, enum hindered what);
struct nccl_needs sglang_nccl_needs(const struct engine *engine);
