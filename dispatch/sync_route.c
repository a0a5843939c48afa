/* POST /tailgate/v1/sync. The sync does not depend on its callers: it goes on if they leave. */
#include "base/json_write.h"
#include "dispatch/routes.h"
#include "sync/order.h"

#include <stdlib.h>

struct caller {
    struct link link;
    struct daemon *daemon;
    struct http_exchange *exchange;
};

static void caller_free(void *arg)
{
    struct caller *caller = arg;
    list_remove(&caller->daemon->sync_callers, &caller->link);
    free(caller);
}

static void describe(const struct daemon *daemon, const struct sync_record *record, struct buf *json)
{
    json_open_object(json, NULL);
    json_put_text(json, "outcome", record->outcome);
    json_put_text(json, "version", daemon->fleet->version);
    json_put_text(json, "requested_version", record->version);
    json_put_number(json, "seconds", ns_to_seconds(clock_now() - record->began_ns));
    json_put_number(json, "closed_seconds", ns_to_seconds(record->closed_ns));
    json_open_array(json, "replicas");
    for (const struct sync_replica_record *replica = record->replicas;
         replica < record->replicas + record->replica_count; replica++) {
        json_open_object(json, NULL);
        json_put_text(json, "name", replica->name);
        json_put_str(json, "url", (struct str){replica->name, strcspn(replica->name, "#")});
        json_put_text(json, "result", replica->result);
        json_put_text(json, "version", replica->version);
        json_put_text(json, "error", replica->error);
        json_close_object(json);
    }
    json_close_array(json);
    if (record->error) {
        json_open_object(json, "error");
        json_put_text(json, "message", record->error);
        json_put_text(json, "type", "server_error");
        json_put_text(json, "code", record->outcome);
        json_close_object(json);
    }
    json_close_object(json);
}

static void on_done(void *arg, enum sync_outcome outcome, const struct sync_record *record)
{
    struct daemon *daemon = arg;
    daemon->sync = NULL;
    daemon->counters.syncs[outcome]++;
    tracer_sync(&daemon->tracer, record);
    daemon->last_sync.len = 0;
    describe(daemon, record, &daemon->last_sync);
    LIST_FOR_EACH (caller, &daemon->sync_callers, struct caller, link) {
        http_reply(caller->exchange, outcome == SYNC_COMMITTED ? 200 : 502, HTTP_JSON, buf_str(&daemon->last_sync));
        caller_free(caller);
    }
}

static void name_holdouts(void *daemon, struct buf *out)
{
    status_explain(daemon, out);
}

/* False if it has answered. */
static bool may_join_or_start(struct daemon *daemon, struct http_exchange *exchange, const struct sync_order *order)
{
    const struct fleet *fleet = daemon->fleet;
    const struct sync_order *running = daemon->sync ? &daemon->sync->order : NULL;
    if (running && (strcmp(running->version, order->version) != 0 || strcmp(running->path, order->path) != 0))
        http_reply_error(exchange, 409, "sync_running", "a sync to version %s from %s is still running",
                         running->version, running->path);
    else if (!running && fleet->path && strcmp(fleet->version, order->version) == 0 &&
             strcmp(fleet->path, order->path) != 0)
        http_reply_error(exchange, 409, "version_in_use",
                         "version %s was committed from %s; other weights need another version", fleet->version,
                         fleet->path);
    else
        return !daemon_refuses_work(daemon, exchange);
    return false;
}

void sync_route(void *arg, struct http_exchange *exchange)
{
    static const struct http_handler handler = {.gone = caller_free};
    static const struct sync_events events = {name_holdouts, on_done};
    struct daemon *daemon = arg;
    struct sync_order order;
    struct error error;
    if (!sync_order_parse(buf_str(&http_request_of(exchange)->body), &order, &error)) {
        http_reply_error(exchange, 400, "invalid_sync", "%s", error.text);
    } else if (may_join_or_start(daemon, exchange, &order)) {
        struct caller *caller = mem_zalloc(sizeof *caller);
        *caller = (struct caller){.daemon = daemon, .exchange = exchange};
        list_append(&daemon->sync_callers, &caller->link);
        http_accept(exchange, &handler, caller);
        if (!daemon->sync) {
            daemon->sync = sync_start(daemon->fleet, &daemon->options.sync, order, &events, daemon);
            return;
        }
    }
    sync_order_free(&order);
}

void sync_route_abandon(struct daemon *daemon)
{
    if (daemon->sync)
        sync_abandon(daemon->sync);
    LIST_FOR_EACH (caller, &daemon->sync_callers, struct caller, link) {
        http_reply_error(caller->exchange, 503, "shutting_down", "tailgate shut down before the sync finished");
        caller_free(caller);
    }
}
