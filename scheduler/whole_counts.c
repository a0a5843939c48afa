#include "scheduler/whole_counts.h"

#include <stdlib.h>
#include <string.h>

static size_t find(const struct whole_counts *counts, const char *because)
{
    size_t at = 0;
    while (at < counts->reasons.count && strcmp(counts->reasons.items[at].because, because) != 0)
        at++;
    return at;
}

void whole_counts_add(struct whole_counts *counts, const char *because)
{
    if (counts->reasons.count >= WHOLE_REASONS_KEPT && find(counts, because) == counts->reasons.count)
        because = "other reasons";
    size_t at = find(counts, because);
    if (at == counts->reasons.count)
        VEC_ADD(&counts->reasons, (struct whole_count){.because = mem_strdup(because)});
    struct whole_count *reasons = counts->reasons.items, counted = reasons[at];
    for (counted.samples++; at && reasons[at - 1].samples < counted.samples; at--)
        reasons[at] = reasons[at - 1];
    reasons[at] = counted;
    counts->samples++;
}

void whole_counts_free(struct whole_counts *counts)
{
    VEC_FOR_EACH (reason, &counts->reasons)
        free(reason->because);
    VEC_FREE(&counts->reasons);
}
