/* Reads the Prometheus text format that engines export. */
#pragma once

#include "base/str.h"

struct series {
    struct str name, labels; /* `labels` is the text between the braces. */
    struct str value;
};

/* Takes the next series whose name begins with `prefix`. Comments and malformed lines are passed over. */
bool prometheus_next(struct str *rest, const char *prefix, struct series *series);

/* Returns NaN if the value is not a number. */
double series_value(const struct series *series);

/* Returns the label's value, still escaped; absent if there is no such label. */
struct str series_label(const struct series *series, const char *name);
