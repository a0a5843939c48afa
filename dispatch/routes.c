#include "dispatch/routes.h"

#include "base/base64.h"
#include "base/hash.h"
#include "base/settings.h"
#include "trace/transcode.h"

#include <stdlib.h>

bool route_is_msgpack(const struct http_message *request)
{
    struct str type = http_header(request, "content-type");
    return type.ptr && memmem(type.ptr, type.len, "msgpack", strlen("msgpack"));
}

bool route_read_json(const struct http_message *request, struct buf *text, struct error *error)
{
    if (route_is_msgpack(request))
        return msgpack_to_json(buf_str(&request->body), text, error);
    buf_add_str(text, buf_str(&request->body));
    return true;
}

struct str route_read_object(const struct http_message *request, const char *const *fields, struct buf *text,
                             struct error *error)
{
    struct str body = route_read_json(request, text, error) ? json_parse(buf_str(text), error) : STR_NONE;
    return body.ptr && check_fields(body, fields, error) ? body : STR_NONE;
}

static void health_route(void *daemon, struct http_exchange *exchange)
{
    if (!daemon_refuses_work(daemon, exchange))
        http_reply(exchange, 200, HTTP_JSON, STR("{\"status\":\"ok\"}"));
}

static void report_redirect(void *daemon, struct http_exchange *exchange)
{
    (void)daemon;
    http_reply(exchange, 308, STR("Location: /tailgate/\r\n"), STR(""));
}

static const struct entry {
    const char *method, *path;
    struct http_handler handler;
} entries[] = {
    {"GET", "/health", {.complete = health_route}},
    {"GET", "/v1/models", {.complete = models_route}},
    {"GET", "/metrics", {.complete = metrics_route}},
    {"GET", "/tailgate", {.complete = report_redirect}},
    {"GET", "/tailgate/", {.complete = report_route}},
    {"GET", "/tailgate/v1/status", {.complete = status_route}},
    {"GET", "/tailgate/v1/traces", {.complete = traces_route}},
    {"POST", "/tailgate/v1/sync", {.complete = sync_route}},
    {"POST", "/tailgate/v1/sync/plan", {.complete = sync_plan_route}},
    {"POST", "/tailgate/v1/sync/bucket", {.complete = sync_bucket_route}},
    {"POST", "/tailgate/v1/sync/abort", {.complete = sync_abort_route}},
    {"POST", "/tailgate/v1/sync/teardown", {.complete = sync_teardown_route}},
    {"POST", "/tailgate/v1/replicas", {.complete = replicas_route}},
    {"POST", "/tailgate/v1/waves", {.complete = waves_route}},
    {"POST", "/tailgate/v1/steps", {.complete = steps_route}},
    {"POST", "/tailgate/v1/profile", {.complete = profile_route}},
};

/* The time depends on the length of `given` alone. */
static bool is_token(struct str given, const char *token)
{
    size_t length = strlen(token);
    unsigned difference = given.len != length;
    for (size_t i = 0; i < given.len; i++)
        difference |= (unsigned char)(given.ptr[i] ^ token[i % length]);
    return !difference;
}

/* A browser cannot send a bearer token by itself, so the report also takes the token as a password. */
static bool is_authorised(const struct http_message *request, const char *token, bool by_password)
{
    struct str credentials = http_header(request, "authorization"), scheme = STR_NONE, user;
    str_next(&credentials, ' ', &scheme);
    if (str_is_nocase(scheme, "bearer"))
        return is_token(str_trim(credentials), token);
    struct buf decoded = {0};
    bool basic = by_password && str_is_nocase(scheme, "basic") && base64_decode(str_trim(credentials), &decoded);
    struct str password = buf_str(&decoded);
    bool authorised = basic && str_next(&password, ':', &user) && is_token(password, token);
    buf_free(&decoded);
    return authorised;
}

static void refuse(struct http_exchange *exchange, int status, const char *code, const char *header,
                   const char *message)
{
    struct buf headers = {0}, json = {0};
    buf_add_str(&headers, HTTP_JSON);
    buf_printf(&headers, "%s\r\n", header);
    http_format_error(&json, status, code, message);
    http_reply(exchange, status, buf_str(&headers), buf_str(&json));
    buf_free(&headers);
    buf_free(&json);
}

static void not_found(struct http_exchange *exchange, struct str path)
{
    struct buf paths = {0};
    choice_list(route_path, &paths);
    for (size_t i = 0; i < COUNT_OF(entries); i++)
        buf_add_listed(&paths, entries[i].path);
    http_reply_error(exchange, 404, "unknown_route", "tailgate has no route %.*s; its routes are %s", STR_ARG(path),
                     buf_text(&paths));
    buf_free(&paths);
}

/* False if it has answered. */
static bool admit(const struct daemon *daemon, struct http_exchange *exchange, const char *method, bool ours)
{
    const struct http_message *request = http_request_of(exchange);
    bool get = strcmp(method, "GET") == 0;
    struct str encoding = http_header(request, "content-encoding");
    if (strcmp(request->method, method) != 0 && !(get && strcmp(request->method, "HEAD") == 0))
        refuse(exchange, 405, "wrong_method", get ? "Allow: GET, HEAD" : "Allow: POST",
               get ? "this route takes GET" : "this route takes POST");
    else if (encoding.ptr && !str_is_nocase(encoding, "identity"))
        http_reply_error(exchange, 415, "compressed_body",
                         "the header Content-Encoding is not supported: send the body as it is");
    else if (!get && ours && !daemon->options.token && http_header(request, "origin").ptr)
        http_reply_error(exchange, 403, "from_browser",
                         "a web page may not call this route, and the header Origin says that one did");
    else
        return true;
    return false;
}

void routes_dispatch(void *arg, struct http_exchange *exchange)
{
    struct daemon *daemon = arg;
    const struct http_message *request = http_request_of(exchange);
    struct str path = http_path(request);
    bool page = str_is(path, "/tailgate/") || str_is(path, "/tailgate");
    if (daemon->options.token && !str_is(path, "/health") && !is_authorised(request, daemon->options.token, page)) {
        refuse(exchange, 401, "bad_token",
               page ? "WWW-Authenticate: Basic realm=\"tailgate\"" : "WWW-Authenticate: Bearer",
               "the header Authorization must be \"Bearer\" and the daemon's TAILGATE_TOKEN");
        return;
    }
    int route = choice_find(route_path, path);
    if (route >= 0) {
        if (admit(daemon, exchange, "POST", false))
            generate_route(daemon, exchange, (enum route)route);
        return;
    }
    for (const struct entry *entry = entries; entry < entries + COUNT_OF(entries); entry++) {
        if (str_is(path, entry->path)) {
            if (admit(daemon, exchange, entry->method, true))
                http_accept(exchange, &entry->handler, daemon);
            return;
        }
    }
    not_found(exchange, path);
}
