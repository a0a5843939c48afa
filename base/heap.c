#include "base/heap.h"

#include <stdlib.h>

static void put(struct heap *heap, size_t index, struct heap_node *node)
{
    heap->nodes[index] = node;
    node->index = index;
}

void heap_free(struct heap *heap)
{
    free(heap->nodes);
    *heap = (struct heap){.before = heap->before};
}

void heap_update(struct heap *heap, struct heap_node *node)
{
    size_t at = node->index;
    for (; at > 0 && heap->before(node, heap->nodes[(at - 1) / 2]); at = (at - 1) / 2)
        put(heap, at, heap->nodes[(at - 1) / 2]);
    for (size_t child; (child = 2 * at + 1) < heap->count; at = child) {
        if (child + 1 < heap->count && heap->before(heap->nodes[child + 1], heap->nodes[child]))
            child++;
        if (!heap->before(heap->nodes[child], node))
            break;
        put(heap, at, heap->nodes[child]);
    }
    put(heap, at, node);
}

void heap_push(struct heap *heap, struct heap_node *node)
{
    if (heap->count == heap->capacity) {
        heap->capacity = MAX(2 * heap->capacity, 16);
        heap->nodes = mem_resize(heap->nodes, heap->capacity * sizeof(struct heap_node *));
    }
    put(heap, heap->count++, node);
    heap_update(heap, node);
}

void heap_remove(struct heap *heap, struct heap_node *node)
{
    struct heap_node *last = heap->nodes[--heap->count];
    if (last != node) {
        put(heap, node->index, last);
        heap_update(heap, last);
    }
}
