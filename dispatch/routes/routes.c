#include "dispatch/routes/routes.h"

#include "base/base64.h"
#include "base/hash.h"
#include "base/log.h"
#include "base/settings.h"
#include "trace/transcode.h"

#include <stdio.h>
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
    return body.ptr && json_check_fields(body, fields, error) ? body : STR_NONE;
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

/* A daemon that is stopping still needs the resume, and the calls before it, to finish what it holds. */
static void admin_route(void *arg, struct http_exchange *exchange)
{
    struct daemon *daemon = arg;
    if ((daemon->stage == DRAINING && daemon->trainer.hold.began_ns) || !daemon_refuses_work(daemon, exchange))
        trainer_take(&daemon->trainer, exchange);
}

/* The gate and the engines' groups have one master at a time. False if it has answered. */
static bool trainer_lets(const struct daemon *daemon, struct http_exchange *exchange)
{
    struct buf why = {0};
    bool busy = trainer_explain(&daemon->trainer, &why) || trainer_is_calling(&daemon->trainer);
    if (busy)
        http_reply_error(exchange, 409, "trainer_busy", "%s",
                         why.len ? buf_text(&why) : "a trainer's call to the engines is still running");
    buf_free(&why);
    return !busy;
}

/* A sync that is running may be joined, since a trainer's call is then refused. */
static void sync_unless_held(void *daemon, struct http_exchange *exchange)
{
    if (((struct daemon *)daemon)->syncs.sync || trainer_lets(daemon, exchange))
        sync_route(daemon, exchange);
}

static void teardown_unless_held(void *daemon, struct http_exchange *exchange)
{
    if (trainer_lets(daemon, exchange))
        sync_teardown_route(daemon, exchange);
}

static const struct entry {
    const char *method, *path;
    struct http_handler handler;
} entries[] =
    {
        {"GET", "/health", {.complete = health_route}},
        {"GET", "/v1/models", {.complete = models_route}},
        {"GET", "/metrics", {.complete = metrics_route}},
        {"GET", "/tailgate", {.complete = report_redirect}},
        {"GET", "/tailgate/", {.complete = report_route}},
        {"GET", "/tailgate/v1/status", {.complete = status_route}},
        {"GET", "/tailgate/v1/traces", {.complete = traces_route}},
        {"POST", "/tailgate/v1/sync", {.complete = sync_unless_held}},
        {"POST", "/tailgate/v1/sync/plan", {.complete = sync_plan_route}},
        {"POST", "/tailgate/v1/sync/bucket", {.complete = sync_bucket_route}},
        {"POST", "/tailgate/v1/sync/abort", {.complete = sync_abort_route}},
        {"POST", "/tailgate/v1/sync/teardown", {.complete = teardown_unless_held}},
        {"POST", "/tailgate/v1/replicas", {.complete = replicas_route}},
        {"POST", "/tailgate/v1/waves", {.complete = waves_route}},
        {"POST", "/tailgate/v1/steps", {.complete = steps_route}},
        {"POST", "/tailgate/v1/profile", {.complete = profile_route}},
},
  borrowed_entries[] = {
      {"GET", "/workers", {.complete = workers_list_route}},
      {"POST", "/workers", {.complete = workers_add_route}},
      {"DELETE", "/workers/", {.complete = workers_remove_route}},
      {"GET", "/list_workers", {.complete = workers_list_route}},
      {"POST", "/add_worker", {.complete = workers_add_route}},
      {"POST", "/remove_worker", {.complete = workers_remove_route}},
      {"GET", "/v1/loads", {.complete = loads_route}},
      {"GET", "/is_paused", {.complete = is_stopped_route}},
      {"GET", "/is_sleeping", {.complete = is_stopped_route}},
      {"GET", "/weight_info", {.complete = weight_info_route}},
      {"POST", "/finish_session", {.complete = finish_session_route}},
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
    if (strcmp(http_request_of(exchange)->method, "POST") == 0) /* some trainers do not look at the status */
        log_warn("POST %.*s is no route of tailgate's, and has reached no engine", STR_ARG(path));
    choice_list(route_path, &paths);
    for (size_t i = 0; i < COUNT_OF(entries); i++)
        buf_add_listed(&paths, entries[i].path);
    http_reply_error(
        exchange, 404, "unknown_route",
        "tailgate has no route %.*s, and has sent it to no engine; its routes are %s, and those in docs/trainers.md",
        STR_ARG(path), buf_text(&paths));
    buf_free(&paths);
}

/* A browser sends no Origin with a GET. */
static bool is_from_browser(const struct http_message *request)
{
    return http_header(request, "origin").ptr || http_header(request, "sec-fetch-site").ptr ||
           (strcmp(request->method, "POST") != 0 && str_starts(http_header(request, "user-agent"), "Mozilla/"));
}

/* False if it has answered. */
static bool admit(const struct daemon *daemon, struct http_exchange *exchange, const char *method, bool guarded)
{
    const struct http_message *request = http_request_of(exchange);
    bool get = strcmp(method, "GET") == 0;
    struct str encoding = http_header(request, "content-encoding");
    char allow[32], takes[32];
    if (strcmp(request->method, method) != 0 && !(get && strcmp(request->method, "HEAD") == 0)) {
        snprintf(allow, sizeof allow, "Allow: %s%s", method, get ? ", HEAD" : "");
        snprintf(takes, sizeof takes, "this route takes %s", method);
        refuse(exchange, 405, "wrong_method", allow, takes);
        return false;
    }
    if (encoding.ptr && !str_is_nocase(encoding, "identity"))
        http_reply_error(exchange, 415, "compressed_body",
                         "the header Content-Encoding is not supported: send the body as it is");
    else if (guarded && !daemon->options.token && is_from_browser(request))
        http_reply_error(exchange, 403, "from_browser",
                         "a web page may not call this route, and the header Origin, or the like, says that one did");
    else
        return true;
    return false;
}

/* Of the entries for a path, that of the method if there is one. */
static const struct entry *find_entry(const struct entry *table, size_t count, struct str path, const char *method)
{
    const struct entry *found = NULL;
    for (const struct entry *entry = table; entry < table + count; entry++)
        if (str_is(path, entry->path) && (!found || strcmp(entry->method, method) == 0))
            found = entry;
    return found;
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
    static const struct http_handler admin_handler = {.complete = admin_route};
    const struct admin_route *admin = admin_route_find(path);
    bool post = strcmp(request->method, "POST") == 0;
    const struct entry *entry = find_entry(entries, COUNT_OF(entries), path, request->method);
    if (!entry)
        entry = find_entry(borrowed_entries, COUNT_OF(borrowed_entries),
                           str_starts(path, "/workers/") ? STR("/workers/") : path, request->method);
    if (entry && admit(daemon, exchange, entry->method, strcmp(entry->method, "GET") != 0))
        http_accept(exchange, &entry->handler, daemon);
    else if (admin &&
             admit(daemon, exchange,
                   admin->traits & TRAIT_POST && (post || !(admin->traits & TRAIT_GET)) ? "POST" : "GET", true))
        http_accept(exchange, &admin_handler, daemon);
    else if (!entry && !admin)
        not_found(exchange, path);
}
