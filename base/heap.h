/* A binary heap whose members know their place, so that any can be removed or given a new key. It owns nothing. */
#pragma once

#include "base/util.h"

struct heap_node {
    size_t index;
};

struct heap {
    bool (*before)(const struct heap_node *a, const struct heap_node *b);
    struct heap_node **nodes;
    size_t count, capacity;
};

void heap_free(struct heap *heap);
void heap_push(struct heap *heap, struct heap_node *node);
void heap_remove(struct heap *heap, struct heap_node *node);

/* Restores the order after the key of one node has changed. */
void heap_update(struct heap *heap, struct heap_node *node);

static inline struct heap_node *heap_top(const struct heap *heap)
{
    return heap->count ? heap->nodes[0] : NULL;
}
