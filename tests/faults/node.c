/* An engine's process: its starts and deaths, the order in which it works, and what a fault does to it. */
#include "tests/faults/node.h"

#include "tests/faults/cells.h"
#include "tests/faults/host.h"
#include "tests/faults/wire.h"

#include <stdio.h>

#define NEVER UINT64_MAX

struct node nodes[MAX_NODES];
size_t node_count;

static void start(void *arg)
{
    struct node *node = arg;
    note("node %zu is up", node->index);
    node->up = true;
    node->process++;
    for (size_t i = 0; i < BUCKETS; i++)
        node->parts[i] = world.setup.require_sync ? DUMMY_WEIGHTS : 0;
    node->cached = NO_WEIGHTS;
    snprintf(node->label, sizeof node->label, "default");
    if (node->process > 1 && !world.calm)
        clients_send_some(POLL_NS);
}

void nodes_create(void)
{
    unsigned dialects = world.setup.dialects;
    node_count = random_between(3, MAX_NODES);
    for (size_t i = 0; i < node_count; i++) {
        struct node *node = &nodes[i];
        bool sglang = dialects == SGLANG || (dialects & SGLANG && (i == node_count - 2 || (i && one_in(3))));
        *node = (struct node){.index = i, .dialect = sglang ? SGLANG : VLLM, .spare = i == node_count - 1};
        node->ranks = one_in(4) ? 2 : 1;
        node->gpus_per_rank = (uint32_t)random_between(1, 2);
        node->slots = (uint32_t)random_between(1, 6);
        snprintf(node->url, sizeof node->url, "http://127.0.0.1:%u", (uint16_t)(FIRST_PORT + i));
        timer_init(&node->step, NULL, node_step, node);
        start(node);
    }
    if (nodes[0].dialect == VLLM && nodes[1].dialect == VLLM && one_in(3)) {
        nodes[0].twin = &nodes[1];
        nodes[1].twin = &nodes[0];
        nodes[0].ranks = nodes[1].ranks = 1;
        nodes[1].gpus_per_rank = nodes[0].gpus_per_rank;
    }
}

struct node *nodes_pick(void)
{
    return &nodes[random_below(node_count - 1)];
}

static void die(struct node *node, uint64_t down_ns)
{
    note("node %zu dies", node->index);
    node->up = node->update_open = false;
    node->died_ns = world.now_ns;
    node->frozen_until_ns = 0;
    node->pause = RUNS;
    node->asleep = 0;
    node->group = NULL;
    node->work = node->pausing = node->generations = (struct list){0};
    wire_close_all(node);
    later(trouble_for(down_ns), start, node);
}

static bool is_unwatched(const struct node *node)
{
    return node && node->unwatched_ns && world.now_ns < node->unwatched_ns + POLL_NS;
}

/*
 * Some restarts fit between two polls, unlike any real one; but not after a probe that timed out or a call that was
 * cancelled, which may leave no connection to drop. A deployment goes down as a whole.
 */
void node_restart(void *arg)
{
    struct node *node = arg;
    uint64_t down_ns = random_between(50 * MILLISECOND, one_in(2) ? POLL_NS / 2 : 3 * SECOND);
    if (!node->up)
        return;
    down_ns += is_unwatched(node) || is_unwatched(node->twin) ? POLL_NS : 0;
    die(node, down_ns);
    if (node->twin)
        die(node->twin, down_ns);
}

bool node_is_stuck(const struct node *node)
{
    return node->work.count || node->frozen_until_ns == NEVER || (node->asleep && node->missed_wake);
}

static int own_weights(const struct node *node)
{
    bool whole = !node->update_open;
    for (size_t i = 1; i < BUCKETS; i++)
        whole &= node->parts[i] == node->parts[0];
    return whole ? node->parts[0] : HALF_LOADED;
}

int node_weights(const struct node *node)
{
    int weights = own_weights(node);
    if (node->twin && own_weights(node->twin) != weights)
        return MIXED_EXPERTS;
    return node->cached == NO_WEIGHTS || node->cached == weights ? weights : STALE_CACHE;
}

static void fail(struct node *node, struct http_call *call)
{
    bool says_so = node->dialect == SGLANG && call->route && call->route->manner == LOADS;
    wire_reply(call, says_so ? 400 : 500, "{\"success\":false,\"message\":\"injected\"}");
}

/* Returns false while the call blocks the core. SGLang holds an update back until it is idle, or paused. */
static bool work_on(struct node *node, struct http_call *call)
{
    bool loads = call->route->manner == LOADS;
    if (loads && node->dialect == SGLANG && node->generations.count && node->pause == RUNS && !node->asleep)
        return false;
    if (!call->ready_ns) {
        uint64_t takes_ns = call->fault == CALL_LATE ? random_between(PHASE_TIMEOUT_NS, 3 * PHASE_TIMEOUT_NS / 2)
                            : loads                  ? random_below(one_in(10) ? 2 * POLL_NS : 100 * MILLISECOND)
                                                     : 0;
        call->ready_ns = call->fault == CALL_HANG ? NEVER : world.now_ns + takes_ns;
        if (takes_ns)
            later(call->fault ? trouble_for(takes_ns) : takes_ns, nodes_poke, NULL);
        if (loads) {
            node->parts[BUCKETS - 1] = HALF_LOADED;
            node->loaded_ns = world.now_ns;
        }
    }
    if (world.now_ns < call->ready_ns)
        return false;
    if (call->fault != CALL_FAILURE && !(loads && node->asleep & WEIGHTS_ASLEEP))
        return call->route->serve(node, call);
    fail(node, call);
    return true;
}

static bool is_quiet(const struct node *node)
{
    return node->pause == FREEZES || (node->pause == FINISHES && !node->generations.count);
}

static bool advance(struct node *node)
{
    bool moved = false;
    LIST_FOR_EACH (call, &node->generations, struct http_call, node_link)
        if (!call->handler)
            list_remove(&node->generations, &call->node_link);
    LIST_FOR_EACH (call, &node->work, struct http_call, node_link) {
        list_remove(&node->work, &call->node_link);
        if (!work_on(node, call)) {
            list_prepend(&node->work, &call->node_link);
            break;
        }
        moved = true;
    }
    if (node->pause == RUNS || (is_quiet(node) && (!node->twin || is_quiet(node->twin)))) {
        LIST_FOR_EACH (call, &node->pausing, struct http_call, node_link) {
            list_remove(&node->pausing, &call->node_link);
            wire_reply(call, 200, "{}");
        }
    }
    if (node->generations.count && !node->step.due_ns && node->pause != FREEZES && !node->asleep)
        timer_after(&node->step, random_between(5, world.calm ? 8 : world.setup.slow_tokens ? 900 : 40) * MILLISECOND);
    return moved;
}

void nodes_poke(void *unused)
{
    (void)unused;
    for (bool moved = true; moved;) {
        moved = false;
        for (struct node *node = nodes; node < nodes + node_count; node++)
            moved |= (node->work.count || node->generations.count || node->pausing.count) &&
                     world.now_ns >= node->frozen_until_ns && advance(node);
    }
}

static void receive_again(void *arg)
{
    struct http_call *call = arg;
    if (call->node->up && call->process == call->node->process)
        node_receive(call);
}

void node_receive(struct http_call *call)
{
    struct node *node = call->node;
    bool in_turn = call->route && call->route->manner != AT_ONCE;
    if (call->fault == CALL_HANG && !in_turn)
        node->frozen_until_ns = NEVER;
    if (world.now_ns < node->frozen_until_ns) {
        call->fault = call->fault == CALL_LATE ? NO_FAULT : call->fault; /* The freeze makes it late enough. */
        if (node->frozen_until_ns != NEVER)
            later(node->frozen_until_ns - world.now_ns, receive_again, call);
        return;
    }
    if (call->body.len || call->fault)
        note("node %zu gets %s %.*s%s%s", node->index, buf_text(&call->target), STR_ARG(call->json),
             call->fault ? " FAULT: " : "", call->fault ? call_fault_name(call->fault) : "");
    if (call->route && call->route->serve == node_abort)
        node->unwatched_ns = world.now_ns;
    if (call->fault == CALL_RESTART) {
        node_restart(node);
    } else if (call->fault == CALL_BUSY) {
        wire_reply(call, 503, "{}");
    } else if (call->fault == CALL_REFUSAL) {
        wire_reply(call, one_in(2) ? 401 : 422, "{}");
    } else if (call->fault == CALL_SWALLOWED) {
        return;
    } else if (call->fault == CALL_LATE && (!in_turn || (strstr(call->name, "/pause") && one_in(2)))) {
        call->fault = NO_FAULT; /* Other calls overtake it. */
        later(trouble_for(random_between(PHASE_TIMEOUT_NS, 5 * PHASE_TIMEOUT_NS / 4)), receive_again, call);
    } else if (in_turn) {
        list_append(&node->work, &call->node_link);
    } else if (call->fault == CALL_FAILURE) {
        fail(node, call);
    } else if (call->route) {
        call->route->serve(node, call);
    } else {
        wire_reply(call, 404, "{}");
    }
    if (call->body.len || in_turn)
        nodes_poke(NULL);
}
