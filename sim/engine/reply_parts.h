/* What the writers of a simulated engine's replies share. */
#pragma once

#include "sim/engine/engine.h"

/* The part of one choice that a message tells. */
struct sim_view {
    struct sim_choice *choice;
    const struct body *body;
    bool vllm;
    uint32_t from, to; /* output tokens */
    struct str text;
};

/* Writes a null member for each of `keys`, which are separated by spaces. It writes none for NULL. */
void sim_put_nulls(struct buf *out, const char *keys);
void sim_put_ids(struct buf *out, const char *key, const uint32_t *ids, uint32_t count);
void sim_put_output_ids(struct buf *out, const char *key, const struct sim_view *view);
void sim_put_experts(struct buf *out, const struct sim_view *view, struct str start_field);
void sim_put_spans(struct buf *out, const struct sim_choice *choice);

/* Call it before the label changes: the output so far keeps the old one. */
void sim_close_spans(struct sim_engine *engine);
