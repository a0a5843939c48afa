/* Which engines a trainer's call goes to, and whether it may go at all. */
#pragma once

#include "sync/trainer/call.h"

/* Refuses a call that an engine has no route for. */
stage_fn relay_check_route;

/* Refuses a pause, an update or a join that an engine is known to fail, before it has harmed any request. */
stage_fn relay_check_engines;

/* Each of these chooses the engines and passes the call on. The last takes those that an earlier stage has chosen. */
stage_fn relay_to_one, relay_to_all, relay_abort, relay_resume, relay_to_chosen;
