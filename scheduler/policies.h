/* The policies that TAILGATE_POLICY can name. */
#pragma once

#include "scheduler/policy.h"

/* The name of each policy, and NULL past the last. */
const char *policy_name(int index);
const struct policy *policy_at(int index);

/* The priority of a policy that leaves jobs in their order of arrival. */
struct priority priority_by_arrival(const struct job *job);
