#include "dispatch/admission.h"

#include "net/limits.h"

/* Bodies that wait here may fill the budget by themselves, so a share of it can always be unfolded on top of them. */
#define ASSURED_SHARE 4

static bool may_enter(const struct admission *admission, const struct entrant *entrant)
{
    if (entrant->unsized && admission->is_sizing)
        return false;
    return admission->unlimited || !entrant->bytes || !admission->bytes || memory_is_left(entrant->bytes) ||
           admission->bytes + entrant->bytes <= usage.limits.max_memory / ASSURED_SHARE;
}

static void ask(struct admission *admission, struct entrant *entrant, bool is_first)
{
    if (!is_first || !may_enter(admission, entrant)) {
        (is_first ? list_prepend : list_append)(&admission->waiting, &entrant->link);
        entrant->state = ENTRANT_WAITING;
        usage.waiting_requests++;
        return;
    }
    entrant->state = ENTRANT_INSIDE;
    admission->is_sizing |= entrant->unsized;
    admission->bytes += entrant->bytes;
    usage.request_bytes += entrant->bytes;
    entrant->enter(entrant);
}

void admission_ask(struct admission *admission, struct entrant *entrant)
{
    ask(admission, entrant, !admission->waiting.count);
}

void admission_ask_again(struct admission *admission, struct entrant *entrant, uint64_t bytes)
{
    admission_leave(admission, entrant);
    entrant->unsized = false;
    entrant->bytes = bytes;
    ask(admission, entrant, true);
}

void admission_let_in(struct admission *admission)
{
    for (struct entrant *first;
         (first = LIST_FIRST_OF(&admission->waiting, struct entrant, link)) && may_enter(admission, first);) {
        admission_leave(admission, first);
        ask(admission, first, true);
    }
}

void admission_give_back(struct admission *admission, struct entrant *entrant, uint64_t bytes)
{
    bytes = MIN(bytes, entrant->bytes);
    entrant->bytes -= bytes;
    admission->bytes -= bytes;
    usage.request_bytes -= bytes;
}

void admission_leave(struct admission *admission, struct entrant *entrant)
{
    if (entrant->state == ENTRANT_WAITING) {
        list_remove(&admission->waiting, &entrant->link);
        usage.waiting_requests--;
    } else if (entrant->state == ENTRANT_INSIDE) {
        admission_give_back(admission, entrant, entrant->bytes);
        admission->is_sizing &= !entrant->unsized;
    }
    entrant->state = ENTRANT_OUTSIDE;
}
