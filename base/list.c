#include "base/list.h"

void list_append(struct list *list, struct link *link)
{
    *link = (struct link){.prev = list->last};
    *(list->last ? &list->last->next : &list->first) = link;
    list->last = link;
    list->count++;
}

void list_remove(struct list *list, struct link *link)
{
    *(link->prev ? &link->prev->next : &list->first) = link->next;
    *(link->next ? &link->next->prev : &list->last) = link->prev;
    *link = (struct link){0};
    list->count--;
}

void list_prepend(struct list *list, struct link *link)
{
    *link = (struct link){.next = list->first};
    *(list->first ? &list->first->prev : &list->last) = link;
    list->first = link;
    list->count++;
}
