/* Parses the URL of a Redis server. */
#include "trace/store/store.h"

#include <stdio.h>

#define DEFAULT_PORT 6379

static bool decode_into(struct str encoded, char *field, size_t size, const char *what, struct error *error)
{
    struct buf decoded = {0};
    url_decode(encoded, false, &decoded);
    bool fits = (size_t)snprintf(field, size, "%s", buf_text(&decoded)) < size;
    buf_free(&decoded);
    return fits || FAIL(error, "the %s is longer than %zu bytes", what, size - 1);
}

static bool parse_database(struct str text, struct redis_url *url, struct error *error)
{
    uint64_t number;
    if (!str_to_u64(text, &number) || number > INT32_MAX)
        return FAIL(error, "the database must be a number");
    url->database = (uint32_t)number;
    return true;
}

static bool parse_query(struct str query, struct redis_url *url, struct error *error)
{
    for (struct str name, value; query_next(&query, &name, &value);) {
        if (!str_is(name, "db"))
            return FAIL(error, "the only query parameter is db (percent-encode a ? in the password)");
        if (!parse_database(value, url, error))
            return false;
    }
    return true;
}

/* Errors quote nothing from the text, since a mistake can put the password in any part of it. */
bool redis_url_parse(struct str text, struct redis_url *url, struct error *error)
{
    struct url parts;
    url_split(text, &parts);
    *url = (struct redis_url){.given = true};
    if (str_is(parts.scheme, "unix") || str_is(parts.scheme, "redis+unix")) {
        if (parts.authority.len || parts.path.len < 2)
            return FAIL(error, "a socket's path is absolute, as in unix:///run/redis.sock");
        if (!decode_into(parts.path, url->socket_path, sizeof url->socket_path, "socket's path", error))
            return false;
    } else if (str_is(parts.scheme, "redis")) {
        if (!endpoint_parse(parts.authority, DEFAULT_PORT, &url->endpoint, error))
            return FAIL(error, "the host or port is malformed (percent-encode a / or ? in the password)");
        if (str_skip(&parts.path, "/") && parts.path.len && !parse_database(parts.path, url, error))
            return false;
    } else if (str_is(parts.scheme, "rediss")) {
        return FAIL(error, "tailgate does not speak TLS; reach Redis through a local tunnel such as stunnel");
    } else {
        return FAIL(error, "the scheme is unknown");
    }
    struct str password = parts.userinfo, user = STR_NONE;
    if (str_next(&password, ':', &user) && !password.ptr) { /* as redis-cli reads it, one word is a password */
        password = user;
        user = STR_NONE;
    }
    return decode_into(user, url->user, sizeof url->user, "user", error) &&
           decode_into(password, url->password, sizeof url->password, "password", error) &&
           parse_query(parts.query, url, error);
}
