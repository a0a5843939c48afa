/* The requests that name a LoRA adapter which is being unloaded. */
#pragma once

#include "dispatch/state.h"

/* This is the updater's event `adapter_users`. */
bool adapter_users_visit(void *arg, struct adapter *adapter, enum users_action action);
