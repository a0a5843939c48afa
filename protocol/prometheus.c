#include "protocol/prometheus.h"

#include <math.h>

bool prometheus_next(struct str *rest, const char *prefix, struct series *series)
{
    for (struct str line; str_next(rest, '\n', &line);) {
        if (!str_starts(line, prefix))
            continue;
        size_t end = 0;
        while (end < line.len && line.ptr[end] != '{' && line.ptr[end] != ' ')
            end++;
        *series = (struct series){.name = str_slice(line, 0, end)};
        if (end < line.len && line.ptr[end] == '{') {
            const char *close = memrchr(line.ptr + end, '}', line.len - end);
            if (!close)
                continue;
            series->labels = str_slice(line, end + 1, (size_t)(close - line.ptr));
            end += series->labels.len + 2;
        }
        struct str after = str_trim(str_slice(line, end, line.len));
        str_next(&after, ' ', &series->value); /* A timestamp may follow. */
        return true;
    }
    return false;
}

double series_value(const struct series *series)
{
    double value;
    return str_to_double(series->value, &value) ? value : NAN;
}

struct str series_label(const struct series *series, const char *name)
{
    for (struct str rest = series->labels, key; str_next(&rest, '=', &key) && str_skip(&rest, "\"");) {
        size_t end = 0;
        while (end < rest.len && rest.ptr[end] != '"')
            end += rest.ptr[end] == '\\' ? 2 : 1;
        if (end >= rest.len)
            break;
        str_skip(&key, ",");
        if (str_is(str_trim(key), name))
            return str_slice(rest, 0, end);
        rest = str_slice(rest, end + 1, rest.len);
    }
    return STR_NONE;
}
