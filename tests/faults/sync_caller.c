/* A trainer that asks for managed syncs, and sends the weights itself when they go by a collective. */
#include "tests/faults/sync_caller.h"

#include "base/json/json.h"
#include "base/json/write.h"
#include "tests/faults/checkpoints.h"
#include "tests/faults/collective.h"
#include "tests/faults/course.h"
#include "tests/faults/front.h"
#include "tests/faults/host.h"
#include "tests/faults/inside.h"
#include "tests/faults/own_calls.h"

#include <stdio.h>

#define SYNC_ROUTE "/tailgate/v1/sync"

static struct trainer {
    char request[2048];
    struct http_exchange *exchange; /* This is NULL between syncs. */
    size_t read, syncs_before;
    size_t buckets_heard, buckets_named;
    bool stalled, names_no_more, wants_events, must_commit;
    struct collective *in_use[SGLANG + 1];
} trainer;

static void abort_groups(void)
{
    collective_abort(&trainer.in_use[VLLM]);
    collective_abort(&trainer.in_use[SGLANG]);
}

static void end_attempt(bool committed)
{
    trainer.exchange = NULL;
    if (!committed || !world.setup.keep_groups)
        abort_groups();
    course_end_attempt(committed);
}

static void steer(const char *route, const char *fields)
{
    char body[256];
    snprintf(body, sizeof body, "{\"version\":%d,%s}", world.trained, fields);
    front_call(route, body, NULL, NULL);
}

#define TENSORS "[{\"name\":\"w%zu\",\"dtype\":\"bfloat16\",\"shape\":[8]}]"

/* The buckets come as from an iterator, whose last one is not known to be the last. */
static void name_next_bucket(void)
{
    char fields[128] = "\"more\":false";
    if (trainer.buckets_named < BUCKETS)
        snprintf(fields, sizeof fields, "\"more\":true,\"tensors\":" TENSORS, trainer.buckets_named);
    trainer.buckets_named++;
    steer(SYNC_ROUTE "/bucket", fields);
}

static void broadcast(size_t bucket)
{
    if (bucket < trainer.buckets_heard || trainer.stalled) /* A call that joins is told of the earlier ones again. */
        return;
    trainer.buckets_heard++;
    collective_broadcast(trainer.in_use[VLLM], bucket);
    collective_broadcast(trainer.in_use[SGLANG], bucket);
    char sent[32];
    snprintf(sent, sizeof sent, "\"sent\":%zu", trainer.buckets_heard);
    if (world.setup.reports_sent)
        steer(SYNC_ROUTE "/bucket", sent);
    if (world.setup.streams_buckets && !trainer.names_no_more)
        name_next_bucket();
}

static enum dialect dialect_of(struct str object)
{
    return json_string_is(json_get(object, "kind"), "vllm") ? VLLM : SGLANG;
}

static void follow(struct str event)
{
    struct str name = json_get(event, "event");
    if (json_string_is(name, "bucket"))
        broadcast(json_count_or(json_get(event, "index"), 0));
    if (json_string_is(name, "group_failed"))
        collective_abort(&trainer.in_use[dialect_of(event)]);
    if (!json_string_is(json_get(event, "phase"), "join") || trainer.stalled)
        return;
    collective_join(trainer.in_use[VLLM]);
    collective_join(trainer.in_use[SGLANG]);
}

static bool says_committed(struct http_exchange *exchange)
{
    return strstr(buf_text(&exchange->body), "\"outcome\":\"committed\"") != NULL;
}

static void on_sync_news(struct http_exchange *exchange)
{
    if (exchange != trainer.exchange)
        return;
    for (const char *end; (end = strchr(buf_text(&exchange->body) + trainer.read, '\n'));) {
        struct str line = {exchange->body.ptr + trainer.read, (size_t)(end - exchange->body.ptr) - trainer.read};
        trainer.read += line.len + 1;
        note("the trainer hears %.*s", (int)line.len, line.ptr);
        if (world.setup.means != BY_DISK)
            follow(line);
    }
    if (exchange->state == EXCHANGE_OPEN)
        return;
    if (exchange->state != EXCHANGE_DAEMON_GONE && !strstr(buf_text(&exchange->body), "\"outcome\":"))
        violation("a sync ended with no outcome: %d %s", exchange->status, buf_text(&exchange->body));
    if (world.setup.means == BY_DISK && !world.setup.hides_folder && says_committed(exchange) &&
        world.published != world.trained && !strstr(buf_text(&exchange->body), "marker_error"))
        violation("version %d has committed, and its marker is missing", world.trained);
    if (trainer.must_commit && world.disturbed == 1 && !says_committed(exchange))
        violation("a sync that had committed was sent again, and failed");
    end_attempt(says_committed(exchange));
}

static void post_request(void)
{
    trainer.read = 0;
    trainer.exchange = front_call(SYNC_ROUTE, trainer.request, on_sync_news, NULL);
}

static void open_request(struct buf *json)
{
    const struct setup *setup = &world.setup;
    json_open_object(json, NULL);
    json_put_int(json, "version", world.trained);
    json_put_text(json, "mode", sync_mode_name((int)setup->mode));
    json_put_bool(json, "events", trainer.wants_events);
    bool mixed = setup->means == BY_EXTENSION && setup->dialects & SGLANG;
    if (setup->means == BY_DISK || mixed)
        json_put_text(json, "path", checkpoint_path());
    if (setup->means == BY_DISK) {
        json_put_text(json, "publish", setup->hides_folder ? NULL : "LOADED");
        return;
    }
    json_put_text(json, "method", "nccl");
    if (setup->means == BY_EXTENSION)
        json_put_raw(json, "extension",
                     STR("{\"init\":\"own_init\",\"start\":\"own_start\",\"update\":\"own_update\","
                         "\"finish\":\"own_finish\",\"destroy\":\"own_destroy\"}"));
    json_open_array(json, "from_disk");
    for (const struct node *node = nodes; mixed && node < nodes + node_count; node++)
        if (node->dialect == SGLANG && inside_engine(node).in_fleet)
            json_put_text(json, NULL, node->url);
    json_close_array(json);
}

static void send_request(struct buf *json)
{
    snprintf(trainer.request, sizeof trainer.request, "%s}", buf_text(json));
    buf_free(json);
    trainer.syncs_before = world.update_count;
    post_request();
}

static void put_group(struct buf *json, struct str planned, struct collective *standing)
{
    char name[16];
    snprintf(name, sizeof name, "g%u", standing ? standing->port : 0);
    bool reused = standing && json_string_is(json_get(planned, "kept"), name);
    struct collective *group = reused ? standing : collective_new(json_count_or(json_get(planned, "world_size"), 0));
    sightings[SIGHT_GROUP_REUSED] += reused;
    trainer.in_use[dialect_of(planned)] = group;
    json_open_object(json, NULL);
    json_put_raw(json, "kind", json_get(planned, "kind"));
    buf_printf(json, ",\"name\":\"g%u\",\"master_address\":\"127.0.0.1\",\"master_port\":%u}", group->port,
               group->port);
}

static void on_plan(struct http_exchange *exchange)
{
    note("the plan is %s", buf_text(&exchange->body));
    if (exchange->state != EXCHANGE_ANSWERED || exchange->status != 200) {
        end_attempt(false);
        return;
    }
    struct str plan = json_parse(buf_str(&exchange->body), NULL);
    struct buf json = {0};
    struct collective *standing[] = {NULL, trainer.in_use[VLLM], trainer.in_use[SGLANG]};
    trainer.in_use[VLLM] = trainer.in_use[SGLANG] = NULL;
    open_request(&json);
    json_put_raw(&json, "topology", json_get(plan, "topology"));
    json_put_bool(&json, "keep_groups", world.setup.keep_groups);
    json_put_bool(&json, "reports_sent", world.setup.reports_sent);
    json_put_bool(&json, "more", world.setup.streams_buckets);
    json_open_array(&json, "groups");
    for (struct str rest = json_elements(json_get(plan, "groups")), group; json_next(&rest, NULL, &group);)
        put_group(&json, group, standing[dialect_of(group)]);
    json_close_array(&json);
    json_open_array(&json, "buckets");
    for (size_t i = 0; i < trainer.buckets_named; i++)
        buf_printf(&json, "%s" TENSORS, i ? "," : "", i);
    json_close_array(&json);
    send_request(&json);
}

void sync_caller_begin(void)
{
    world.had_sync = true;
    trainer.stalled = trainer.names_no_more = trainer.must_commit = false;
    trainer.wants_events = world.setup.means != BY_DISK || one_in(2);
    trainer.buckets_heard = 0;
    trainer.buckets_named = world.setup.streams_buckets ? 1 : BUCKETS;
    struct buf json = {0};
    open_request(&json);
    if (world.setup.means == BY_DISK) {
        send_request(&json);
        return;
    }
    json_close_object(&json);
    front_call(SYNC_ROUTE "/plan", buf_text(&json), on_plan, NULL);
    buf_free(&json);
}

static void on_repeat_news(struct http_exchange *exchange)
{
    const struct past_update *sync = exchange->owner;
    if (exchange->state != EXCHANGE_OPEN && exchange->state != EXCHANGE_DAEMON_GONE &&
        (!sync->ended || says_committed(exchange) != (sync->outcome == SYNC_COMMITTED)))
        violation("a repeated call did not share the sync's outcome: %s", buf_text(&exchange->body));
}

static void on_rival_news(struct http_exchange *exchange)
{
    if (exchange->status != 409)
        violation("another sync, or a pause, in the midst of a sync got %d", exchange->status);
}

void sync_caller_repeat(void)
{
    struct sync_view sync = inside_sync();
    if (!sync.running)
        return;
    front_call(SYNC_ROUTE, trainer.request, on_repeat_news, &world.updates[world.update_count - 1]);
    front_call(SYNC_ROUTE, "{\"version\":77,\"path\":\"/other\"}", on_rival_news, NULL);
    if (!world.disturbed && sync.closed_admission && sync.phase < PHASE_RESUME) /* Otherwise it may outwait the sync. */
        front_call(own_target(nodes[0].dialect, STOP_ABORT, BY_DISK, OWN_STOP), "{}", on_rival_news, NULL);
}

/* The communicators of a sync that has ended cannot be used again, so it is repeated only if that moves nothing. */
static void come_back(void *unused)
{
    (void)unused;
    const struct past_update *sync = &world.updates[trainer.syncs_before];
    bool running = inside_sync().running;
    bool committed = sync->ended && sync->outcome == SYNC_COMMITTED && world.disturbed == 1;
    trainer.must_commit = committed;
    if (running || world.setup.means == BY_DISK || committed)
        post_request();
    else
        end_attempt(false);
}

void sync_caller_leave(void)
{
    if (!trainer.exchange || trainer.exchange->state != EXCHANGE_OPEN)
        return;
    front_leave(trainer.exchange);
    trainer.exchange = NULL;
    later(random_below(one_in(4) ? 2 * PHASE_TIMEOUT_NS : 200 * MILLISECOND), come_back, NULL);
}

void sync_caller_give_up(void)
{
    steer(SYNC_ROUTE "/abort", "\"reason\":\"injected\"");
    abort_groups();
}

void sync_caller_stall(void)
{
    *(world.setup.streams_buckets ? &trainer.names_no_more : &trainer.stalled) = true;
}

void sync_caller_reset(void)
{
    trainer = (struct trainer){0};
}
