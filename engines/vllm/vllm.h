/* How vLLM is described and polled, for the kinds that stand in front of its workers. */
#pragma once

#include "engines/steps.h"

extern const struct admin_step vllm_describe_steps[], vllm_poll_steps[];
