/* A doubly linked list whose links live in its members. All zeros is an empty list. The list owns nothing. */
#pragma once

#include "base/util.h"

struct link {
    struct link *prev, *next;
};

struct list {
    struct link *first, *last;
    size_t count;
};

static inline void *list_owner(const struct link *link, size_t offset)
{
    return link ? (char *)link - offset : NULL;
}

#define LIST_FIRST_OF(list, type, member) ((type *)list_owner((list)->first, offsetof(type, member)))
#define LIST_LAST_OF(list, type, member) ((type *)list_owner((list)->last, offsetof(type, member)))
#define LIST_AFTER(item, type, member) ((type *)list_owner((item)->member.next, offsetof(type, member)))

/* The body may remove or free `item`, and no other member. */
/* NOLINTBEGIN(bugprone-macro-parentheses): `type` and `item` are declared here. */
#define LIST_FOR_EACH(item, list, type, member)                        \
    for (type *item = LIST_FIRST_OF(list, type, member), *item##_next; \
         item && (item##_next = LIST_AFTER(item, type, member), true); item = item##_next)
/* NOLINTEND(bugprone-macro-parentheses) */

void list_append(struct list *list, struct link *link);
void list_prepend(struct list *list, struct link *link);
void list_remove(struct list *list, struct link *link);
