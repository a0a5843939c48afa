/* Reads the list of faults, and counts each down as it strikes. */
#include "sim/engine/faults.h"

#include "base/settings.h"

static const char *fault_name(int fault)
{
    static const char *const names[] = {"drop",         "drop_midway",  "busy",  "rate_limit", "error",
                                        "dead",         "hang",         "stall", "freeze",     "garble",
                                        "reload_fails", "reload_hangs", NULL};
    return names[fault];
}

bool faults_parse(struct str text, struct faults *faults, struct error *error)
{
    struct faults parsed = {0};
    for (struct str count, name = STR_NONE; str_next(&text, ',', &count);) {
        count = str_trim(count);
        if (!count.len || !str_next(&count, ':', &name))
            continue;
        int fault = choice_find(fault_name, name);
        if (fault < 0) {
            struct buf names = {0};
            choice_list(fault_name, &names);
            error_set(error, "unknown fault \"%.*s\"; the faults are %s", STR_ARG(name), buf_text(&names));
            buf_free(&names);
            return false;
        }
        parsed.left[fault] = UINT64_MAX;
        if (count.ptr && !str_to_u64(count, &parsed.left[fault]))
            return FAIL(error, "the count of %s must be a whole number", fault_name(fault));
    }
    *faults = parsed;
    return true;
}

bool fault_strikes(struct faults *faults, enum fault fault)
{
    bool strikes = faults->left[fault] > 0;
    faults->left[fault] -= strikes;
    return strikes;
}
