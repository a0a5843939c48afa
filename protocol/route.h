/* The routes whose requests are scheduled. Each is a lane of the scheduler. */
#pragma once

#include "scheduler/job.h"

enum route {
    ROUTE_VLLM_GENERATE,
    ROUTE_SGLANG_GENERATE,
    ROUTE_COMPLETIONS,
    ROUTE_CHAT,
    ROUTE_SKYRL_GENERATE,
    ROUTE_RESPONSES,
    ROUTE_MESSAGES,

    /* These generate nothing. Each stands for several paths: those of both engines, and those of only one. */
    ROUTE_POOLING,
    ROUTE_VLLM_POOLING,
    ROUTE_SGLANG_POOLING,
};

_Static_assert(ROUTE_SGLANG_POOLING + 1 == LANE_COUNT, "each route needs a lane");

#define AGENT_ROUTES (1U << ROUTE_RESPONSES | 1U << ROUTE_MESSAGES)

/* Whether it is the Responses API or the Messages API, whose replies have no choices and whose streams are events. */
static inline bool route_is_agents(enum route route)
{
    return AGENT_ROUTES >> route & 1;
}

static inline bool route_is_pooling(enum route route)
{
    return route >= ROUTE_POOLING;
}

/* The path of each generation route, and NULL past the last. */
const char *route_path(int route);

/* Every scheduled path, and NULL past the last. Those of the generation routes come first, in their order. */
const char *scheduled_path(int index);
enum route scheduled_route(int index);

/* Its path or, for a message about a route with several, words for them. */
const char *route_name(enum route route);
