/* How a simulated engine generates. It never asks whether its weights are fit to use: the tokens say what they were. */
#include "tests/faults/node.h"

#include <stdio.h>

static bool is_native(const struct http_call *call)
{
    return strcmp(call->name, "/generate") == 0;
}

bool node_generate(struct node *node, struct http_call *call)
{
    bool native = is_native(call);
    struct str limit = native ? json_get(json_get(call->json, "sampling_params"), "max_new_tokens")
                              : json_get(call->json, "max_tokens");
    for (struct str rest = json_elements(json_get(call->json, native ? "input_ids" : "prompt")), id;
         json_next(&rest, NULL, &id);)
        call->position++;
    call->position -= PROMPT_TOKENS;
    call->tokens_left = json_count_or(limit, 1);
    call->streamed = json_is_true(json_get(call->json, "stream"));
    if (node->dialect == SGLANG)
        snprintf(call->id, sizeof call->id, "%.*s", STR_ARG(json_get(call->json, "rid")));
    list_append(&node->generations, &call->node_link);
    return true;
}

/* `finish` is NULL for a frame that is not the last. */
static void send_tokens(struct node *node, struct http_call *call, const char *finish)
{
    struct buf out = {0};
    char reason[32] = "null";
    if (finish)
        snprintf(reason, sizeof reason, is_native(call) ? "{\"type\":\"%s\"}" : "\"%s\"", finish);
    buf_add_text(&out, call->streamed ? "data: " : "");
    if (is_native(call))
        buf_printf(&out,
                   "{\"output_ids\":[%s],\"meta_info\":{\"finish_reason\":%s,\"completion_tokens\":%u,"
                   "\"weight_version\":\"%s\"}}",
                   buf_text(&call->tokens), reason, call->made, node->label);
    else
        buf_printf(&out, "{\"choices\":[{\"index\":0,\"token_ids\":[%s],\"finish_reason\":%s}]}",
                   buf_text(&call->tokens), reason);
    buf_add_text(&out, !call->streamed ? "" : finish ? "\n\ndata: [DONE]\n\n" : "\n\n");
    call->tokens.len = 0;
    wire_send(call, 200, str_from(buf_text(&out)), finish != NULL);
    buf_free(&out);
    if (finish)
        list_remove(&node->generations, &call->node_link);
}

bool node_abort(struct node *node, struct http_call *call)
{
    struct str id =
        node->dialect == SGLANG ? json_get(call->json, "rid") : json_first(json_get(call->json, "request_ids"));
    LIST_FOR_EACH (generation, &node->generations, struct http_call, node_link)
        if (str_is(id, generation->id))
            send_tokens(node, generation, "abort");
    wire_reply(call, 200, "{}");
    return true;
}

/* An update that has begun has the GPUs to itself. Between two of its calls, an engine that is not paused runs. */
static bool can_step(const struct node *node)
{
    const struct http_call *first = LIST_FIRST_OF(&node->work, struct http_call, node_link);
    return node->up && node->pause != FREEZES && world.now_ns >= node->frozen_until_ns && !(first && first->ready_ns);
}

void node_step(void *arg)
{
    struct node *node = arg;
    if (!can_step(node) || (node->twin && !can_step(node->twin)))
        return;
    int weights = node_weights(node);
    LIST_FOR_EACH (call, &node->generations, struct http_call, node_link) {
        node->cached = node->cached == NO_WEIGHTS ? weights : node->cached;
        buf_add_text(&call->tokens, call->tokens.len ? "," : "");
        buf_add_u64(&call->tokens, (uint64_t)weights * POSITIONS + call->position + call->made++);
        if (!--call->tokens_left || call->streamed)
            send_tokens(node, call, call->tokens_left ? NULL : "length");
    }
    nodes_poke(NULL);
}
