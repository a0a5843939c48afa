/* The operator, who changes the fleet at any moment and restarts engines. */
#include "tests/faults/operator.h"

#include "base/json/json.h"
#include "tests/faults/front.h"
#include "tests/faults/host.h"
#include "tests/faults/inside.h"
#include "tests/faults/node.h"
#include "tests/faults/own_calls.h"

#include <stdio.h>

/* Only the action unfence reads the version. */
static const struct http_exchange *operate(const char *action, const struct node *node, int version)
{
    char body[160];
    snprintf(body, sizeof body, "{\"action\":\"%s\",\"url\":\"%s\",\"version\":\"%d\"}", action, node->url, version);
    return front_call("/tailgate/v1/replicas", body, NULL, NULL);
}

void operator_add(void)
{
    operate("add", one_in(2) ? &nodes[node_count - 1] : nodes_pick(), 0);
}

void operator_drain(void)
{
    operate("drain", nodes_pick(), 0);
}

void operator_remove(void)
{
    operate("remove", nodes_pick(), 0);
}

static void add_again(void *node)
{
    sightings[SIGHT_ADDED_AGAIN_IN_UPDATE] +=
        !inside_engine(node).in_fleet && (world.own_closed || inside_sync().running);
    operate("add", node, 0);
}

/* The engine is back before it has left, or after. */
static struct node *remove_for_a_while(void)
{
    struct node *node = nodes_pick();
    operate("remove", node, 0);
    later(trouble_for(random_below(one_in(2) ? 20 * MILLISECOND : 3 * POLL_NS)), add_again, node);
    return node;
}

void operator_remove_and_add(void)
{
    remove_for_a_while();
}

void operator_replace(void)
{
    later(trouble_for(random_below(2 * POLL_NS)), node_restart, remove_for_a_while());
}

/* This operator vouches only for what is true, and will stay so. */
void operator_unfence(void)
{
    struct str status = front_status();
    int version = version_number(json_get(status, "version"));
    for (const struct node *node = nodes; status.ptr && node < nodes + node_count; node++) {
        if (!inside_engine(node).fenced || !node->up || node->twin || node->work.count ||
            node->frozen_until_ns > world.now_ns || node_weights(node) != version)
            continue;
        sightings[SIGHT_UNFENCED] += operate("unfence", node, version)->status == 200;
    }
}

void operator_churn(void *unused)
{
    (void)unused;
    static void (*const changes[])(void) = {operator_add,     operator_add,    operator_add,           operator_drain,
                                            operator_replace, operator_remove, operator_remove_and_add};
    if (world.calm)
        return;
    world.disturbed++;
    changes[random_below(COUNT_OF(changes))]();
    later(random_below(one_in(2) ? 100 * MILLISECOND : 3 * POLL_NS), operator_churn, NULL);
}

void operator_restart_stuck(void)
{
    for (struct node *node = nodes; node < nodes + node_count; node++)
        if (node_is_stuck(node))
            node_restart(node);
}

void operator_restore_fleet(void)
{
    for (const struct node *node = nodes; node < nodes + node_count; node++)
        operate("add", node, 0);
}

void operator_resume(void)
{
    const char *target = own_target(world.setup.dialects, world.setup.stop, BY_DISK, OWN_GO_ON);
    if (target)
        front_call(target, "{}", NULL, NULL);
}
