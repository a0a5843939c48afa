/*
 * A growing array of items of one type. All zeros is an empty one. Adding an item may move all of them, so a pointer to
 * an item is valid only until the next is added. The macros evaluate `vec` more than once.
 */
#pragma once

#include "base/util.h"

#include <stdlib.h>
#include <string.h>

/* NOLINTBEGIN(bugprone-macro-parentheses,bugprone-sizeof-expression): types are arguments, and may be pointers. */

/* Each use is a type of its own. Give it a name with typedef if functions pass it around. */
#define VEC(type)               \
    struct {                    \
        type *items;            \
        size_t count, capacity; \
    }

/* Appends an item and yields a pointer to it. The item may be a compound literal, and must not read `vec`. */
#define VEC_ADD(vec, ...)                                                                              \
    ((vec)->items = vec_make_room((vec)->items, (vec)->count, &(vec)->capacity, sizeof *(vec)->items), \
     (vec)->items[(vec)->count] = (__VA_ARGS__), (__typeof__((vec)->items))vec_pass(&(vec)->items[(vec)->count++]))

/* Removes one item, and keeps the others in order. */
#define VEC_REMOVE(vec, index) vec_remove((vec)->items, &(vec)->count, (index), sizeof *(vec)->items)

#define VEC_FREE(vec) (free((void *)(vec)->items), (void)memset((vec), 0, sizeof *(vec)))

/* Declares `item` as a pointer to each item in turn. The body must not add or remove any. */
#define VEC_FOR_EACH(item, vec) \
    for (__typeof__(&*(vec)->items) item = (vec)->items; item && item < (vec)->items + (vec)->count; item++)

/* NOLINTEND(bugprone-macro-parentheses,bugprone-sizeof-expression) */

static inline void *vec_make_room(void *items, size_t count, size_t *capacity, size_t item_bytes)
{
    if (items && count < *capacity)
        return items;
    *capacity = MAX(2 * count, 4);
    return mem_resize(items, *capacity * item_bytes);
}

/* A function's result may go unused without a warning, which that of an expression may not. */
static inline void *vec_pass(void *item)
{
    return item;
}

static inline void vec_remove(void *items, size_t *count, size_t index, size_t item_bytes)
{
    char *item = (char *)items + index * item_bytes;
    memmove(item, item + item_bytes, (--*count - index) * item_bytes);
}
