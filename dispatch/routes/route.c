#include "dispatch/routes/route.h"

#include "base/json/write.h"
#include "dispatch/sorting.h"
#include "engines/fleet_state.h"
#include "engines/roster.h"
#include "trace/transcode.h"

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

void route_put_error(struct buf *json, const char *code, const char *message)
{
    json_open_object(json, "error");
    json_put_text(json, "message", message);
    json_put_text(json, "type", "server_error");
    json_put_text(json, "code", code);
    json_close_object(json);
}

struct engine *route_add_engine(struct pools *pools, struct http_exchange *exchange, const char *entry)
{
    struct daemon *pool = pools_with_engine(pools, str_from(entry));
    struct fleet *fleet = pool->fleet;
    struct engine_url url;
    struct error error;
    if (!engine_url_parse(str_from(entry), &url, &error)) {
        http_reply_error(exchange, 400, "invalid_url", "the engine's URL is not accepted: %s", error.text);
        return NULL;
    }
    if (!fleet_allows(fleet, url.http.endpoint.host, &error)) {
        http_reply_error(exchange, 403, "host_not_allowed", "%s", error.text);
        return NULL;
    }
    struct engine *engine = sorting_on_added(pool, fleet_add(fleet, str_from(entry)));
    fleet_save(fleet);
    return engine;
}
