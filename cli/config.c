#include "cli/config.h"

#include "base/log.h"

#include <stdlib.h>

static bool parse_redis(const struct setting *setting, const char *text, void *field, struct error *error)
{
    (void)setting;
    return redis_url_parse(str_from(text), field, error);
}

static bool parse_run(const struct setting *setting, const char *text, void *field, struct error *error)
{
    size_t length = strspn(text, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.");
    return length <= 128 && !text[length] && setting_text.parse(setting, text, field, error);
}

static bool parse_filter(const struct setting *setting, const char *text, void *field, struct error *error)
{
    return dump_query_set(field, str_from(setting->flag), str_from(text), error);
}

static const struct setting_type type_redis = {parse_redis,
                                               "`redis://user:password@host:port/database`, or `unix:///path?db=N`"},
                                 type_run = {parse_run, "up to 128 letters, digits, dots, dashes and underscores"},
                                 type_name_filter = {parse_filter, "a name"},
                                 type_time_filter = {
                                     parse_filter,
                                     "Unix seconds, a timestamp with its zone, or how long ago, as in 10m"};

#define AT(field) offsetof(struct config, field)
#define FOR_ALL (~0U)
#define FOR_STORE (FOR_SERVE | FOR_TRACE)

/* clang-format off */
static const struct setting rows[] = {
    {"state-dir", NULL, &setting_text, AT(store.state_dir), FOR_STORE,
     .help = "Holds the fleet's state, and traces and history when there is no Redis. One daemon uses it at a time. "
             "By default `$XDG_STATE_HOME/tailgate`, or `~/.local/state/tailgate`."},
    {"redis-url", NULL, &type_redis, AT(store.redis), FOR_STORE, .secret = true,
     .help = "Keep traces and history in this Redis."},
    {"run", "default", &type_run, AT(store.run), FOR_STORE,
     .help = "The name of this run. Its Redis keys begin with `tailgate:NAME:`."},

    {"format", "jsonl", &type_name_filter, AT(trace.query), FOR_TRACE, .flag_only = true, .choice = dump_format_name,
     .help = "The form of the output."},
    {"kind", NULL, &type_name_filter, AT(trace.query), FOR_TRACE, .flag_only = true, .choice = record_kind_name,
     .help = "Only records of these kinds, separated by commas."},
    {"wave", NULL, &type_name_filter, AT(trace.query), FOR_TRACE, .flag_only = true,
     .help = "Only records of this wave."},
    {"replica", NULL, &type_name_filter, AT(trace.query), FOR_TRACE, .flag_only = true,
     .help = "Only records that name this replica."},
    {"since", NULL, &type_time_filter, AT(trace.query), FOR_TRACE, .flag_only = true,
     .help = "Only records from this time on."},
    {"until", NULL, &type_time_filter, AT(trace.query), FOR_TRACE, .flag_only = true,
     .help = "Only records up to this time."},
    {"input", NULL, &setting_text, AT(trace.input), FOR_TRACE, .flag_only = true,
     .help = "Read this msgpack dump instead of a daemon or a store."},
    {"output", NULL, &setting_text, AT(trace.output), FOR_TRACE, .flag_only = true,
     .help = "Write this file instead of standard output."},

    {"log-level", "info", &setting_choice, AT(log_level), FOR_ALL, .choice = log_level_name,
     .help = "The least that is logged."},
    {"log-format", "text", &setting_choice, AT(log_format), FOR_ALL, .choice = log_format_name,
     .help = "The form of log lines, which go to standard error."},
};
/* clang-format on */

const struct settings config_settings = {rows, COUNT_OF(rows)};

bool config_finish(struct config *config, struct error *error)
{
    (void)config, (void)error;
    return true;
}
