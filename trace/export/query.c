/* Reads the format and the filters of a dump. */
#include "base/settings.h"
#include "net/loop.h"
#include "trace/export/dump.h"

#include <math.h>
#include <stdlib.h>
#include <time.h>

static bool choose(const char *what, const char *(*choice)(int index), struct str value, int *index,
                   struct error *error)
{
    if ((*index = choice_find(choice, value)) >= 0)
        return true;
    struct buf choices = {0};
    choice_list(choice, &choices);
    error_set(error, "unknown %s \"%.*s\"; the choices are %s", what, STR_ARG(value), buf_text(&choices));
    buf_free(&choices);
    return false;
}

/* Reads a timestamp of RFC 3339, which always names its zone. */
static bool parse_timestamp(struct str value, double *unix_time)
{
    char *text = str_dup(value);
    struct tm parts = {0}, zone = {0};
    char *rest = strptime(text, "%Y-%m-%dT%H:%M:%S", &parts);
    double fraction = rest && *rest == '.' ? strtod(rest, &rest) : 0;
    if (rest && *rest == ' ') /* It was a + that was not percent-encoded. */
        *rest = '+';
    rest = rest ? strptime(rest, "%z", &zone) : NULL;
    bool parsed = rest && !*rest;
    *unix_time = (double)(timegm(&parts) - zone.tm_gmtoff) + fraction;
    free(text);
    return parsed;
}

static bool parse_time(struct str name, struct str value, double *unix_time, struct error *error)
{
    uint64_t ago_ns;
    if (duration_parse(value, &ago_ns)) {
        *unix_time = clock_to_unix(clock_now()) - ns_to_seconds(ago_ns); /* This clock stamps the records too. */
    } else if (!(str_to_double(value, unix_time) && isfinite(*unix_time)) && !parse_timestamp(value, unix_time)) {
        return FAIL(error,
                    "%.*s \"%.*s\" is not a time; the choices are Unix seconds, a timestamp with its zone "
                    "(2026-01-31T08:00:00Z), or how long ago (90s, 10m, 2h)",
                    STR_ARG(name), STR_ARG(value));
    }
    *unix_time = fmax(*unix_time, 1e-9); /* 0 would mean no bound */
    return true;
}

static bool set_name(char **field, struct str name, struct str value, struct error *error)
{
    if (*field)
        return FAIL(error, "%.*s is given twice, and takes one name", STR_ARG(name));
    *field = str_dup(value);
    return true;
}

bool dump_query_set(struct dump_query *query, struct str name, struct str value, struct error *error)
{
    int index;
    if (str_is(name, "format"))
        return choose("format", dump_format_name, value, &query->format, error);
    if (str_is(name, "kind")) {
        for (struct str kind; str_next(&value, ',', &kind); query->kinds |= 1U << index)
            if (!choose("kind", record_kind_name, str_trim(kind), &index, error))
                return false;
        return true;
    }
    if (str_is(name, "wave") || str_is(name, "replica"))
        return set_name(str_is(name, "wave") ? &query->wave : &query->replica, name, value, error);
    if (str_is(name, "since") || str_is(name, "until"))
        return parse_time(name, value, str_is(name, "since") ? &query->since : &query->until, error);
    return FAIL(error, "unknown filter \"%.*s\"; the choices are format, kind, wave, replica, since, until",
                STR_ARG(name));
}

void dump_query_free(struct dump_query *query)
{
    free(query->wave);
    free(query->replica);
    *query = (struct dump_query){0};
}
