/*
 * The course of a run: the trainer syncs a few times among faults; then the faults stop, the operator restarts what is
 * stuck, and one more sync has to commit.
 */
#include "base/json/write.h"
#include "tests/faults/node.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define STORMY_SYNCS 3
#define MAX_GROUPS_MADE 64
#define SYNC_ROUTE "/tailgate/v1/sync"

static struct trainer {
    int version, in_folder, attempts;
    char order[2048];
    struct http_exchange *exchange; /* NULL between syncs */
    size_t read, syncs_before;
    size_t buckets_heard, buckets_named;
    bool stalled, names_no_more, wants_events, must_commit;

    struct collective groups[MAX_GROUPS_MADE], *in_use[SGLANG + 1];
    size_t group_count;
} trainer;

static void begin_attempt(void *unused);
static void on_sync_news(struct http_exchange *exchange);

struct collective *trainer_group_at(uint32_t port)
{
    return &trainer.groups[port - 1];
}

/* A checkpoint is one file, whose length is its version. In some runs only the engines see it. */
static const char *checkpoint_path(void)
{
    static char path[256];
    snprintf(path, sizeof path, "%s/%s%d", world.folder, world.setup.hides_folder ? "hidden/" : "",
             world.setup.one_folder ? 0 : trainer.version);
    return path;
}

int trainer_checkpoint_at(struct str path)
{
    return world.setup.one_folder ? trainer.in_folder : path.ptr[path.len - 2] - '0';
}

static void write_checkpoint(void)
{
    trainer.in_folder = trainer.version;
    if (!world.setup.hides_folder && truncate(checkpoint_path(), trainer.version) != 0)
        violation("cannot write %s", checkpoint_path());
}

static void abort_group(enum dialect dialect)
{
    struct collective *group = trainer.in_use[dialect];
    if (group)
        group->aborted = true;
    trainer.in_use[dialect] = NULL;
    nodes_poke(NULL);
}

static void wait_for_the_end(void *unused)
{
    (void)unused;
    if (front_open_count()) {
        later(POLL_NS / 4, wait_for_the_end, NULL);
        return;
    }
    watch_the_end();
    world.over = true;
}

static void send_last_wave(void *unused)
{
    (void)unused;
    clients_send_some(MILLISECOND);
    later(2 * POLL_NS, wait_for_the_end, NULL);
}

static void restore_fleet(void *unused)
{
    (void)unused;
    for (size_t i = 0; i < node_count; i++)
        faults_operate("add", i);
    later(2 * POLL_NS, begin_attempt, NULL);
}

/* Twice, as a fault may show itself late. */
static void restart_the_stuck(void *again)
{
    for (struct node *node = nodes; node < nodes + node_count; node++)
        if (node_is_stuck(node))
            node_restart(node);
    later(again ? 3 * PHASE_TIMEOUT_NS / 2 : 3 * SECOND, again ? restart_the_stuck : restore_fleet, NULL);
}

static void train(void)
{
    trainer.version++;
    write_checkpoint();
}

static void end_attempt(bool committed)
{
    const struct setup *setup = &world.setup;
    trainer.exchange = NULL;
    if (!committed || !setup->keep_groups) {
        abort_group(VLLM);
        abort_group(SGLANG);
    }
    if (world.calm) {
        bool tries_catch_up = setup->means == BY_DISK && one_in(3);
        if (!committed)
            violation("a sync did not commit, long after the last fault");
        world.disturbed += tries_catch_up;
        if (tries_catch_up)
            node_restart(&nodes[random_below(node_count)]);
        later(tries_catch_up ? 10 * SECOND : 0, send_last_wave, NULL);
        return;
    }
    if (world.daemon && world.daemon->syncs.sync) { /* only a plan has failed, or its order was lost */
        later(POLL_NS, begin_attempt, NULL);
        return;
    }
    bool moves_on = committed || one_in(2);
    uint64_t step_ns = random_below(one_in(3) ? 4 * POLL_NS : 200 * MILLISECOND);
    if (moves_on)
        train();
    if (++trainer.attempts < STORMY_SYNCS) {
        faults_between_syncs();
        later(step_ns, begin_attempt, NULL);
        return;
    }
    note("the faults stop");
    world.calm = true;
    later(0, world.disturbed ? restart_the_stuck : restore_fleet, &trainer);
}

static void steer(const char *route, const char *fields)
{
    char body[256];
    snprintf(body, sizeof body, "{\"version\":%d,%s}", trainer.version, fields);
    front_post(route, body, NULL, NULL);
}

#define TENSORS "[{\"name\":\"w%zu\",\"dtype\":\"bfloat16\",\"shape\":[8]}]"

/* As from an iterator, whose last bucket is not known to be the last. */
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
    if (bucket < trainer.buckets_heard || trainer.stalled) /* a call that joins is told of the earlier ones again */
        return;
    trainer.buckets_heard++;
    for (enum dialect dialect = VLLM; dialect <= SGLANG; dialect++) {
        struct collective *group = trainer.in_use[dialect];
        if (group) {
            group->sent++;
            group->bucket = bucket;
            group->weights = trainer.version;
        }
    }
    nodes_poke(NULL);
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
        abort_group(dialect_of(event));
    if (!json_string_is(json_get(event, "phase"), "join") || trainer.stalled)
        return;
    for (enum dialect dialect = VLLM; dialect <= SGLANG; dialect++)
        if (trainer.in_use[dialect])
            trainer.in_use[dialect]->ranks |= 1;
    nodes_poke(NULL);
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
        follow(json_parse(line, NULL));
    }
    if (exchange->state == EXCHANGE_OPEN)
        return;
    if (exchange->state != EXCHANGE_DAEMON_GONE && !strstr(buf_text(&exchange->body), "\"outcome\":"))
        violation("a sync ended with no outcome: %d %s", exchange->status, buf_text(&exchange->body));
    if (world.setup.means == BY_DISK && !world.setup.hides_folder && says_committed(exchange) &&
        world.published != trainer.version && !strstr(buf_text(&exchange->body), "marker_error"))
        violation("version %d has committed, and its marker is missing", trainer.version);
    if (trainer.must_commit && world.disturbed == 1 && !says_committed(exchange))
        violation("a sync that had committed was sent again, and failed");
    end_attempt(says_committed(exchange));
}

static void post_order(void)
{
    trainer.read = 0;
    trainer.exchange = front_post(SYNC_ROUTE, trainer.order, on_sync_news, NULL);
}

static void open_order(struct buf *json)
{
    const struct setup *setup = &world.setup;
    json_open_object(json, NULL);
    json_put_int(json, "version", trainer.version);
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
    for (const struct node *node = nodes; mixed && world.daemon && node < nodes + node_count; node++)
        if (node->dialect == SGLANG && fleet_find(world.daemon->fleet, str_from(node->url)))
            json_put_text(json, NULL, node->url);
    json_close_array(json);
}

static void send_order(struct buf *json)
{
    snprintf(trainer.order, sizeof trainer.order, "%s}", buf_text(json));
    buf_free(json);
    trainer.syncs_before = world.sync_count;
    post_order();
}

static void put_group(struct buf *json, struct str planned, struct collective *standing)
{
    char name[16];
    snprintf(name, sizeof name, "g%d", standing ? (int)(standing - trainer.groups) + 1 : 0);
    bool reused = standing && json_string_is(json_get(planned, "kept"), name);
    struct collective *group = reused ? standing : &trainer.groups[trainer.group_count++];
    sightings[SIGHT_GROUP_REUSED] += reused;
    if (!reused) {
        *group = (struct collective){.world_size = json_count_or(json_get(planned, "world_size"), 0)};
        group->abort_is_heard = !one_in(3);
        memset(group->awaited, 0xff, sizeof group->awaited);
    }
    trainer.in_use[dialect_of(planned)] = group;
    int port = (int)(group - trainer.groups) + 1;
    json_open_object(json, NULL);
    json_put_raw(json, "kind", json_get(planned, "kind"));
    buf_printf(json, ",\"name\":\"g%d\",\"master_address\":\"127.0.0.1\",\"master_port\":%d}", port, port);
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
    open_order(&json);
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
    send_order(&json);
}

static void ask_for_sync(void *unused)
{
    (void)unused;
    struct buf json = {0};
    open_order(&json);
    if (world.setup.means == BY_DISK) {
        send_order(&json);
        return;
    }
    json_close_object(&json);
    front_post(SYNC_ROUTE "/plan", buf_text(&json), on_plan, NULL);
    buf_free(&json);
}

static void begin_attempt(void *unused)
{
    (void)unused;
    if (!world.daemon) {
        later(POLL_NS / 2, begin_attempt, NULL);
        return;
    }
    trainer.stalled = trainer.names_no_more = trainer.must_commit = false;
    trainer.wants_events = world.setup.means != BY_DISK || one_in(2);
    trainer.buckets_heard = 0;
    trainer.buckets_named = world.setup.streams_buckets ? 1 : BUCKETS;
    clients_send_some(50 * MILLISECOND);
    later(random_below(100 * MILLISECOND), ask_for_sync, NULL);
}

void trainer_start(void)
{
    trainer = (struct trainer){0};
    train();
    later(random_below(200 * MILLISECOND), begin_attempt, NULL);
}

static void on_repeat_news(struct http_exchange *exchange)
{
    const struct past_sync *sync = exchange->owner;
    if (exchange->state != EXCHANGE_OPEN && exchange->state != EXCHANGE_DAEMON_GONE &&
        (!sync->ended || says_committed(exchange) != (sync->outcome == SYNC_COMMITTED)))
        violation("a repeated call did not share the sync's outcome: %s", buf_text(&exchange->body));
}

static void on_rival_news(struct http_exchange *exchange)
{
    if (exchange->status != 409)
        violation("a second, different sync got %d", exchange->status);
}

void trainer_repeat(void)
{
    if (!world.daemon || !world.daemon->syncs.sync)
        return;
    front_post(SYNC_ROUTE, trainer.order, on_repeat_news, &world.syncs[world.sync_count - 1]);
    front_post(SYNC_ROUTE, "{\"version\":77,\"path\":\"/other\"}", on_rival_news, NULL);
}

/* The communicators of a sync that has ended cannot be used again, so its order is repeated only if that moves nothing.
 */
static void come_back(void *unused)
{
    (void)unused;
    const struct past_sync *sync = &world.syncs[trainer.syncs_before];
    bool running = world.daemon && world.daemon->syncs.sync;
    bool committed = sync->ended && sync->outcome == SYNC_COMMITTED && world.disturbed == 1;
    trainer.must_commit = committed;
    if (running || world.setup.means == BY_DISK || committed)
        post_order();
    else
        end_attempt(false);
}

void trainer_leave(void)
{
    if (!trainer.exchange || trainer.exchange->state != EXCHANGE_OPEN)
        return;
    front_leave(trainer.exchange);
    trainer.exchange = NULL;
    later(random_below(one_in(4) ? 2 * PHASE_TIMEOUT_NS : 200 * MILLISECOND), come_back, NULL);
}

void trainer_give_up(void)
{
    steer(SYNC_ROUTE "/abort", "\"reason\":\"injected\"");
    abort_group(VLLM);
    abort_group(SGLANG);
}

void trainer_stall(void)
{
    *(world.setup.streams_buckets ? &trainer.names_no_more : &trainer.stalled) = true;
}
