/* Picks the backend that the options ask for. */
#include "trace/store/backend.h"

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
