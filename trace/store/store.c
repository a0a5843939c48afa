#include "trace/store/store.h"

#include "base/log.h"
#include "base/settings.h"
#include "trace/store/reader.h"

struct store *store_open(struct event_base *base, const struct store_options *options, struct history *history,
                         struct error *error)
{
    return options->redis.given ? redis_store_open(base, options, history)
                                : file_store_open(base, options, history, error);
}

struct reader *reader_open(const struct store_options *options, struct error *error)
{
    return options->redis.given ? redis_reader_open(options, error) : file_reader_open(options->state_dir, error);
}

int record_kind_of(const struct record *record)
{
    return choice_find(record_kind_name, unpack_str(unpack_get(&record->fields, "kind")));
}

void store_set_problem(struct store *store, const char *problem)
{
    if (problem && !store->status.problem)
        log_warn("traces are not being stored, and generation goes on: %s", problem);
    else if (!problem && store->status.problem)
        log_info("traces are being stored again; %llu records have been dropped since start-up",
                 (unsigned long long)store->status.dropped);
    if (problem)
        error_set(&store->problem, "%s", problem);
    store->status.problem = problem ? store->problem.text : NULL;
}

bool store_check_format(const char *what, double format, int known, struct error *error)
{
    if (format > known)
        return FAIL(error,
                    "%s has format version %g, and this tailgate reads up to version %d. It was left untouched: "
                    "use a newer tailgate, or another TAILGATE_STATE_DIR or TAILGATE_RUN",
                    what, format, known);
    return true;
}
