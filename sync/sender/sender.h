/* The sender, for the command, which has read its settings already. Everything else is in tailgate_sender.h. */
#pragma once

#include "sync/sender/settings.h"
#include "sync/sender/tailgate_sender.h"

enum push_result { PUSH_COMMITTED, PUSH_REFUSED, PUSH_FAILED };

/* It borrows the text that the settings point to. */
struct tailgate_sender *sender_new(const struct sender_settings *settings);
