#include "protocol/route.h"

static const struct {
    const char *path;
    enum route route;
} paths[] = {
    {"/inference/v1/generate", ROUTE_VLLM_GENERATE},
    {"/generate", ROUTE_SGLANG_GENERATE},
    {"/v1/completions", ROUTE_COMPLETIONS},
    {"/v1/chat/completions", ROUTE_CHAT},
    {"/skyrl/v1/generate", ROUTE_SKYRL_GENERATE},
    {"/v1/responses", ROUTE_RESPONSES},
    {"/v1/messages", ROUTE_MESSAGES},
    {"/v1/embeddings", ROUTE_POOLING},
    {"/v2/embed", ROUTE_POOLING},
    {"/classify", ROUTE_POOLING},
    {"/v1/score", ROUTE_POOLING},
    {"/v1/rerank", ROUTE_POOLING},
    {"/pooling", ROUTE_VLLM_POOLING},
    {"/score", ROUTE_VLLM_POOLING},
    {"/rerank", ROUTE_VLLM_POOLING},
    {"/v2/rerank", ROUTE_VLLM_POOLING},
    {"/generative_scoring", ROUTE_VLLM_POOLING},
    {"/encode", ROUTE_SGLANG_POOLING},
    {"/v1/classify", ROUTE_SGLANG_POOLING},
};

const char *route_path(int route)
{
    return route < ROUTE_POOLING ? paths[route].path : NULL;
}

const char *scheduled_path(int index)
{
    return (size_t)index < COUNT_OF(paths) ? paths[index].path : NULL;
}

enum route scheduled_route(int index)
{
    return paths[index].route;
}

const char *route_name(enum route route)
{
    return route == ROUTE_POOLING          ? "the pooling routes"
           : route == ROUTE_VLLM_POOLING   ? "vLLM's own pooling routes"
           : route == ROUTE_SGLANG_POOLING ? "SGLang's own pooling routes"
                                           : paths[route].path;
}
