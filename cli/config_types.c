/* Parses the settings that have a type of their own, such as URLs, hosts and fleets. */
#include "cli/config_types.h"

#include "cli/config.h"
#include "engines/allowlist.h"
#include "sim/offline/fleet.h"

#include <limits.h>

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

static bool parse_endpoint(const struct setting *setting, const char *text, void *field, struct error *error)
{
    (void)setting;
    uint64_t port;
    if (str_to_u64(str_from(text), &port))
        return endpoint_parse(STR("127.0.0.1"), (int)MIN(port, INT_MAX), field, error) && port <= UINT16_MAX;
    return endpoint_parse(str_from(text), -1, field, error);
}

static bool parse_engines(const struct setting *setting, const char *text, void *field, struct error *error)
{
    return engine_urls_check(text, error) && setting_text.parse(setting, text, field, error);
}

static bool parse_hosts(const struct setting *setting, const char *text, void *field, struct error *error)
{
    return allowlist_check(text, error) && setting_text.parse(setting, text, field, error);
}

static bool parse_url(const struct setting *setting, const char *text, void *field, struct error *error)
{
    struct http_url url;
    return http_url_parse(str_from(text), &url, error) && setting_text.parse(setting, text, field, error);
}

static bool parse_token(const struct setting *setting, const char *text, void *field, struct error *error)
{
    for (const char *c = text; *c; c++)
        if (*c <= ' ' || *c > '~')
            return false;
    return setting_text.parse(setting, text, field, error);
}

static bool parse_faults(const struct setting *setting, const char *text, void *field, struct error *error)
{
    (void)setting;
    return faults_parse(str_from(text), field, error);
}

const char *toggle_name(int toggle)
{
    static const char *const names[] = {"off", "on", NULL};
    return names[toggle];
}

const struct setting_type
    type_endpoint = {parse_endpoint, "`host:port`, `[::1]:port`, or a port on 127.0.0.1"},
    type_engines = {parse_engines, "`http://host:port` URLs, separated by commas"},
    type_hosts = {parse_hosts, "names, `*.suffix`, addresses or ranges such as `10.0.0.0/8`, separated by commas"},
    type_url = {parse_url, "an `http://host:port` URL"}, type_token = {parse_token, "printable ASCII with no spaces"},
    type_faults = {parse_faults, "`fault` or `fault:count`, separated by commas"};
const struct setting_type type_redis = {parse_redis,
                                        "`redis://user:password@host:port/database`, or `unix:///path?db=N`"},
                          type_run = {parse_run, "up to 128 letters, digits, dots, dashes and underscores"},
                          type_name_filter = {parse_filter, "a name"},
                          type_time_filter = {parse_filter,
                                              "Unix seconds, a timestamp with its zone, or how long ago, as in 10m"};

static bool parse_fleet(const struct setting *setting, const char *text, void *field, struct error *error)
{
    (void)setting;
    return fleet_parse(str_from(text), field, error);
}

static bool parse_rows(const struct setting *setting, const char *text, void *field, struct error *error)
{
    (void)error;
    for (struct str rest = str_from(text), name; str_next(&rest, ',', &name);) {
        int row = choice_find(setting->choice, str_trim(name));
        if (row < 0 && !str_is(name, setting->zero_word))
            return false;
        *(unsigned *)field |= row < 0 ? ~0U : 1U << row;
    }
    return true;
}

const struct setting_type type_rows = {parse_rows, NULL};
const struct setting_type type_fleet = {parse_fleet, "`COUNTxPRESET:CONSTANT=VALUE:...`, separated by commas"};

const char *sim_cutting_name(int index)
{
    return (const char *const[]){"abort", "chunk", "off", NULL}[index];
}

const char *sim_format_name(int index)
{
    return (const char *const[]){"text", "jsonl", NULL}[index];
}
