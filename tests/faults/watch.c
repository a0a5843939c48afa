/* What is checked after every event, when a sync ends, and when the run does. */
#include "engines/weights.h"
#include "tests/faults/node.h"

#include <stdlib.h>

#define RUN_LIMIT_NS (400 * SECOND)
#define EVENT_LIMIT 1000000 /* far more than a run needs, unless something spins */
#define SLACK_NS (100 * MILLISECOND)
#define LONGEST_PROBE_NS (8 * PROBE_TIMEOUT_NS)

static struct {
    uint64_t events, sync_began_ns, phase_began_ns;
} seen;

static const struct node *node_of(const struct engine *engine)
{
    return &nodes[engine->given.http.endpoint.port - FIRST_PORT];
}

static int version_number(const char *version)
{
    return (int)strtol(version, NULL, 10);
}

/* The sum of the deadlines of the waits that the phase is made of. */
static uint64_t longest(enum sync_phase phase)
{
    switch (phase) {
    case PHASE_CHECK:
        return 3 * PHASE_TIMEOUT_NS + 2 * LONGEST_PROBE_NS;
    case PHASE_DRAIN:
        return 2 * DRAIN_TIMEOUT_NS;
    case PHASE_TRANSFER:
        return (2 * BUCKETS + 3) * PHASE_TIMEOUT_NS;
    default:
        return PHASE_TIMEOUT_NS;
    }
}

static void watch_sync(const struct coordinator *coordinator)
{
    if (coordinator->sync && coordinator->sync->began_ns != seen.sync_began_ns) {
        seen.sync_began_ns = coordinator->sync->began_ns;
        world.syncs[world.sync_count++] = (struct past_sync){
            .version = version_number(coordinator->sync->request.version), .began_ns = seen.sync_began_ns};
    }
    const struct sync *sync = coordinator->catch_up ? coordinator->catch_up : coordinator->sync;
    if (!sync) {
        if (coordinator->fleet->sched->gate.closed)
            violation("admission is closed, and no sync is running");
        return;
    }
    enum sync_phase phase = sync->machine.phase;
    if (sync->phase_began_ns == sync->began_ns) /* it has yet to take its first step */
        return;
    if (world.now_ns - sync->phase_began_ns > longest(phase) + SLACK_NS)
        violation("the phase %s has outlasted its deadlines", sync_phase_name(phase));
    if (sync->phase_began_ns != seen.phase_began_ns) {
        seen.phase_began_ns = sync->phase_began_ns;
        note("phase %s", sync_phase_name(phase));
        faults_on_phase(phase);
    }
}

/* Stricter than the clients, who see a wrong engine only if a request happens to land on it. */
static void watch_routing(const struct fleet *fleet)
{
    for (size_t i = 0; i < fleet->engine_count; i++) {
        const struct engine *engine = fleet->engines[i];
        const struct node *node = node_of(engine);
        if (node->up && engine->ranks[0]->replica->spec.availability == REPLICA_OPEN &&
            node_weights(node) != version_number(engine_version(engine)))
            violation("node %zu is open to requests as version %s, and holds the weights %d", node->index,
                      engine_version(engine), node_weights(node));
    }
}

void watch(void)
{
    if (world.now_ns > RUN_LIMIT_NS || ++seen.events > EVENT_LIMIT)
        violation("the run does not end: %zu calls are unanswered", front_open_count());
    if (world.daemon)
        watch_routing(world.daemon->fleet);
    if (world.daemon)
        watch_sync(&world.daemon->syncs);
}

static void check_result(const struct past_sync *sync, const struct sync_replica_record *replica)
{
    const struct node *node = nodes;
    while (!str_starts(str_from(replica->name), node->url))
        node++;
    bool said_to_hold = strcmp(replica->result, "updated") == 0 || strcmp(replica->result, "current") == 0;
    if (sync->outcome == SYNC_ABORTED && strcmp(replica->result, "updated") == 0)
        violation("node %zu was updated by a sync that is said to be aborted", node->index);
    if (said_to_hold && node->died_ns < sync->began_ns && node_weights(node) != sync->version)
        violation("node %zu is said to be %s, and holds the weights %d", node->index, replica->result,
                  node_weights(node));
}

static void check_nothing_loaded(uint64_t since_ns)
{
    sightings[SIGHT_ABORTED_IN_TRANSFER]++;
    for (const struct node *node = nodes; node < nodes + node_count; node++)
        if (node->loaded_ns >= since_ns)
            violation("a sync is said to have touched nothing, and node %zu took weights", node->index);
}

void on_sync_record(struct tracer *tracer, const struct sync_record *record) IN_PLACE_OF(tracer_sync);
void pass_sync_record(struct tracer *tracer, const struct sync_record *record) ORIGINAL(tracer_sync);

void on_sync_record(struct tracer *tracer, const struct sync_record *record)
{
    pass_sync_record(tracer, record);
    enum sync_outcome outcome = SYNC_COMMITTED;
    while (strcmp(sync_outcome_name(outcome), record->outcome) != 0)
        outcome++;
    if (strcmp(record->mode, "catch_up") == 0) {
        sightings[SIGHT_CATCH_UP] += outcome == SYNC_COMMITTED;
        return;
    }
    struct past_sync *sync = &world.syncs[world.sync_count - 1];
    sightings[SIGHT_OUTCOME + outcome]++;
    sync->ended = true;
    sync->outcome = outcome;
    bool in_force = outcome == SYNC_COMMITTED || outcome == SYNC_PARTIALLY_COMMITTED;
    sync->advanced = in_force && strcmp(record->version, record->previous_version) != 0;
    if (in_force)
        world.committed = sync->version;
    if (outcome != SYNC_COMMITTED && !world.disturbed && !world.setup.slow_tokens)
        violation("with nothing amiss, a sync ended as %s: %s", record->outcome, record->error);
    for (size_t i = 0; i < record->replica_count; i++)
        check_result(sync, &record->replicas[i]);
    /* A rolling sync begins with the engines that are fenced, and may lose only those. */
    for (size_t i = 0; outcome == SYNC_ABORTED && world.setup.mode != MODE_ROLLING && i < record->phase_count; i++)
        if (strcmp(record->phases[i].name, "transfer") == 0)
            check_nothing_loaded(record->phases[i].began_ns);
}

void watch_the_end(void)
{
    const struct daemon *daemon = world.daemon;
    const struct sched *sched = daemon->sched;
    const struct fleet *fleet = daemon->fleet;
    clients_check_order();
    if (daemon->requests.count || daemon->sync_callers.count || daemon->syncs.sync || daemon->syncs.catch_up ||
        daemon->syncs.plans.count || sched->queued || sched->running || sched->in_flight || sched->held.count)
        violation("a count of the daemon's has not returned to zero");
    if (fleet->engine_count != node_count)
        violation("the fleet has %zu of %zu engines", fleet->engine_count, node_count);
    for (size_t i = 0; i < fleet->engine_count; i++) {
        const struct engine *engine = fleet->engines[i];
        const struct node *node = node_of(engine);
        if (engine_problem(engine))
            violation("node %zu does not serve in the end: %s", node->index, engine_problem(engine));
        if (engine_in_flight(engine) || engine->refs || engine->weights->paused_by_us || engine->weights->outgoing ||
            !engine->ranks[0]->replica->lanes)
            violation("the daemon has not let go of node %zu", node->index);
        if (node->pause != RUNS || node->generations.count || node_weights(node) != world.committed)
            violation("node %zu is left paused, at work, or with other weights", node->index);
    }
}

void watch_reset(void)
{
    memset(&seen, 0, sizeof seen);
}
