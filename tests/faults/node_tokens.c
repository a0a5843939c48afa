/* How a simulated engine generates. It never asks whether its weights are fit to use: the tokens say what they were. */
#include "base/json/json.h"
#include "tests/faults/wire.h"

#include <stdio.h>

static bool is_native(const struct http_call *call)
{
    return strcmp(call->name, "/generate") == 0;
}

/* The prompts of a batch are equally long, and each begins with the position that follows that of the one before. */
static void read_prompts(struct http_call *call, struct str prompts)
{
    struct str first = json_first(prompts), item;
    call->listed |= *first.ptr == '[';
    for (struct str rest = json_elements(prompts); *first.ptr == '[' && json_next(&rest, NULL, &item);)
        call->prompts++;
    call->prompts = MAX(call->prompts, 1);
    struct str ids = *first.ptr == '[' ? first : prompts;
    call->position = json_count_or(json_first(ids), 0) - PROMPT_TOKENS;
    for (struct str rest = json_elements(ids); json_next(&rest, NULL, &item);)
        call->position++;
}

/* Returns SGLang's sampling parameters, if the object has them. */
static struct str read_fields(struct http_call *call, struct str object)
{
    struct str parameters = STR_NONE;
    for (struct str rest = json_members(object), key, value; json_next(&rest, &key, &value);) {
        key = str_slice(key, 1, key.len - 1);
        if (str_is(key, "prompt") || str_is(key, "input_ids"))
            read_prompts(call, value);
        else if (str_is(key, "max_tokens") || str_is(key, "max_new_tokens"))
            call->tokens_left = json_count_or(value, 1);
        else if (str_is(key, "n"))
            call->choices_per_prompt = json_count_or(value, 1);
        else if (str_is(key, "stream"))
            call->streamed = json_is_true(value);
        else if (str_is(key, "rid"))
            snprintf(call->id, sizeof call->id, "%.*s", STR_ARG(value));
        else if (str_is(key, "sampling_params"))
            parameters = value;
    }
    return parameters;
}

bool node_generate(struct node *node, struct http_call *call)
{
    call->choices_per_prompt = 1;
    if (node->dialect == SGLANG)
        *call->id = '\0';
    read_fields(call, read_fields(call, call->json));
    call->listed |= call->choices_per_prompt > 1;
    if (!call->tokens_left || call->tokens_left > COUNT_OF(call->weights))
        violation("node %zu was asked for %u tokens", node->index, call->tokens_left);
    list_append(&node->generations, &call->node_link);
    return true;
}

static void add_tokens(const struct http_call *call, uint32_t choice, struct buf *out)
{
    uint32_t position = call->position + choice / call->choices_per_prompt * POSITIONS_PER_PROMPT;
    for (uint32_t i = call->sent; i < call->made; i++) {
        buf_add(out, ",", i > call->sent);
        buf_add_u64(out, (uint64_t)call->weights[i] * POSITIONS + position + i);
    }
}

static void add_choice(const struct http_call *call, uint32_t choice, const char *finish, struct buf *out)
{
    bool native = is_native(call), indexed = !native || (call->listed && call->streamed);
    buf_add_text(out, indexed ? "{\"index\":" : "{");
    if (indexed) {
        buf_add_u64(out, choice);
        buf_add_char(out, ',');
    }
    buf_add_text(out, native ? "\"output_ids\":[" : "\"token_ids\":[");
    add_tokens(call, choice, out);
    buf_add_text(out, native ? "],\"meta_info\":{\"finish_reason\":" : "],\"finish_reason\":");
    if (finish)
        buf_printf(out, native ? "{\"type\":\"%s\"}" : "\"%s\"", finish);
    else
        buf_add_text(out, "null");
    if (native) {
        buf_add_text(out, ",\"completion_tokens\":");
        buf_add_u64(out, call->made);
        buf_add_text(out, ",\"weight_version\":\"");
        buf_add_text(out, call->node->label);
        buf_add_text(out, "\"}");
    }
    buf_add_char(out, '}');
}

/* All the choices of a call step together. `finish` is NULL for a frame that is not the last. */
static void send_tokens(struct node *node, struct http_call *call, const char *finish)
{
    static struct buf out;
    bool native = is_native(call), bare = native && (call->streamed || !call->listed);
    uint32_t choices = call->prompts * call->choices_per_prompt;
    out.len = 0;
    for (uint32_t choice = 0; choice < choices; choice++) {
        bool opens = call->streamed || !choice, closes = call->streamed || choice == choices - 1;
        buf_add_text(&out, call->streamed ? "data: " : "");
        buf_add_text(&out, !opens ? "," : bare ? "" : native ? "[" : "{\"choices\":[");
        add_choice(call, choice, finish, &out);
        buf_add_text(&out, !closes || bare ? "" : native ? "]" : "]}");
        buf_add_text(&out, call->streamed ? "\n\n" : "");
    }
    buf_add_text(&out, call->streamed && finish ? "data: [DONE]\n\n" : "");
    call->sent = call->made;
    wire_send(call, 200, str_from(buf_text(&out)), finish != NULL);
    if (finish)
        list_remove(&node->generations, &call->node_link);
}

void node_abort_all(struct node *node)
{
    LIST_FOR_EACH (generation, &node->generations, struct http_call, node_link)
        send_tokens(node, generation, "abort");
}

bool node_abort(struct node *node, struct http_call *call)
{
    struct str ids =
        node->dialect == SGLANG ? json_get(call->json, "rid") : json_elements(json_get(call->json, "request_ids"));
    for (struct str id; json_next(&ids, NULL, &id);)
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
    return node->up && node->pause != FREEZES && !node->asleep && world.now_ns >= node->frozen_until_ns &&
           !(first && first->ready_ns);
}

void node_step(void *arg)
{
    struct node *node = arg;
    if (!can_step(node) || (node->twin && !can_step(node->twin)))
        return;
    int weights = node_weights(node);
    LIST_FOR_EACH (call, &node->generations, struct http_call, node_link) {
        node->cached = node->cached == NO_WEIGHTS ? weights : node->cached;
        call->weights[call->made++] = (uint8_t)weights;
        if (!--call->tokens_left || call->streamed)
            send_tokens(node, call, call->tokens_left ? NULL : "length");
    }
    nodes_poke(NULL);
}
