/* What each release of vLLM can do, and what its release or its flags rule out for weight syncs. */
#pragma once

#include "engines/engine.h"

extern const struct release_table vllm_releases;

const struct hindrance *vllm_hindrance(const struct engine *engine, enum hindered what);
