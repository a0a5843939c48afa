/* The members that replies of every route have: token ids, routed experts and the spans of versions. */
#include "sim/engine/reply_parts.h"

#include "base/base64.h"
#include "base/json/write.h"

#define EXPERTS_PER_ROW 4

void sim_put_nulls(struct buf *out, const char *keys)
{
    for (struct str rest = str_from(keys), key; str_next(&rest, ' ', &key);) {
        json_put_str(out, NULL, key);
        buf_add_text(out, ":null");
    }
}

void sim_put_ids(struct buf *out, const char *key, const uint32_t *ids, uint32_t count)
{
    json_open_array(out, key);
    for (uint32_t i = 0; i < count; i++)
        json_put_int(out, NULL, ids[i]);
    json_close_array(out);
}

void sim_put_output_ids(struct buf *out, const char *key, const struct sim_view *view)
{
    sim_put_ids(out, key, sim_output(view->choice) + view->from, view->to - view->from);
}

/* A row for each position from `start` to the last but one. vLLM wraps them as a .npy file. */
void sim_put_experts(struct buf *out, const struct sim_view *view, struct str start_field)
{
    const uint32_t *tokens = view->choice->tokens.items;
    uint32_t end = view->choice->prompt_tokens + view->to - 1, start = MIN(json_count_or(start_field, 0), end);
    struct buf file = {0};
    if (view->vllm) {
        buf_add(&file, "\x93NUMPY\x01\0\x76\0", 10);
        buf_printf(&file, "{'descr': '<i4', 'fortran_order': False, 'shape': (%u, 2, 2), }", end - start);
        buf_printf(&file, "%*s\n", (int)(127 - file.len), "");
    }
    for (uint32_t position = start; position < end; position++)
        for (uint32_t i = 0; i < EXPERTS_PER_ROW; i++)
            buf_add(&file, &(uint32_t){(tokens[position] + position * (i + 1)) % 64}, sizeof(uint32_t));
    json_put_raw(out, "routed_experts", STR("\""));
    base64_encode(buf_str(&file), out);
    buf_add_char(out, '"');
    buf_free(&file);
}

static void put_open_span(struct buf *out, const struct sim_choice *choice)
{
    if (choice->spans_end && choice->spans_end == sim_output_count(choice))
        return;
    json_open_object(out, NULL);
    json_put_text(out, "version", choice->generation->engine->label);
    json_put_int(out, "start", choice->spans_end);
    json_put_int(out, "end", sim_output_count(choice));
    json_close_object(out);
}

void sim_close_spans(struct sim_engine *engine)
{
    LIST_FOR_EACH (generation, &engine->generations, struct sim_generation, link) {
        for (struct sim_choice *choice = generation->choices; choice < generation->choices + generation->choice_count;
             choice++) {
            if (sim_output_count(choice))
                put_open_span(&choice->spans, choice);
            choice->spans_end = sim_output_count(choice);
        }
    }
}

void sim_put_spans(struct buf *out, const struct sim_choice *choice)
{
    json_open_array(out, "weight_versions");
    buf_add_str(out, buf_str(&choice->spans));
    put_open_span(out, choice);
    json_close_array(out);
}
