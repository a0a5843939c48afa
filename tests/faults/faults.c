/*
 * Which faults a run gets. Its seed picks one cell: a fault at one call, or a mishap in one phase, of one mode and
 * means. The first run of each cell has that alone, and later ones have random faults besides.
 */
#include "engines/weights.h"
#include "tests/faults/node.h"

#include <stdio.h>

#define MAX_CELLS 4096
#define ANY_MEANS ((1U << MEANS) - 1)
#define DISK (1U << BY_DISK)
#define NCCL (1U << BY_NCCL)
#define EXTENSION (1U << BY_EXTENSION)

/* Every call of a sync. One that changes an engine and is missing here fails the run. */
static const struct sync_step {
    enum dialect dialect;
    enum sync_phase phase;
    const char *name;
    unsigned means; /* 0 for one that only follows an earlier failure, and is left to the random faults */
    enum { ALWAYS, IF_KEPT, IF_CARRIED, IF_STREAMED } needs;
} steps[] = {
    {VLLM, PHASE_CHECK, "/health", ANY_MEANS, ALWAYS},
    {VLLM, PHASE_CHECK, "/is_paused", ANY_MEANS, ALWAYS},
    {VLLM, PHASE_CHECK, "/weight_info", ANY_MEANS, ALWAYS},
    {VLLM, PHASE_CHECK, "/get_world_size", NCCL | EXTENSION, ALWAYS},
    {VLLM, PHASE_DRAIN, "/abort_requests", ANY_MEANS, IF_CARRIED},
    {VLLM, PHASE_PAUSE, "/pause", ANY_MEANS, ALWAYS},
    {VLLM, PHASE_JOIN, "/finish_weight_update", 0, ALWAYS},
    {VLLM, PHASE_JOIN, "/shutdown_weight_transfer_engine", 0, ALWAYS},
    {VLLM, PHASE_JOIN, "/init_weight_transfer_engine", NCCL, ALWAYS},
    {VLLM, PHASE_JOIN, "own_init", EXTENSION, ALWAYS},
    {VLLM, PHASE_TRANSFER, "reload_weights", DISK, ALWAYS},
    {VLLM, PHASE_TRANSFER, "/start_weight_update", NCCL, ALWAYS},
    {VLLM, PHASE_TRANSFER, "/update_weights", NCCL, ALWAYS},
    {VLLM, PHASE_TRANSFER, "/finish_weight_update", NCCL, ALWAYS},
    {VLLM, PHASE_TRANSFER, "own_start", EXTENSION, ALWAYS},
    {VLLM, PHASE_TRANSFER, "own_update", EXTENSION, ALWAYS},
    {VLLM, PHASE_TRANSFER, "own_finish", EXTENSION, ALWAYS},
    {VLLM, PHASE_FLUSH, "/reset_prefix_cache", ANY_MEANS, ALWAYS},
    {VLLM, PHASE_VERIFY, "/update_weight_version", ANY_MEANS, ALWAYS},
    {VLLM, PHASE_VERIFY, "/is_paused", ANY_MEANS, ALWAYS},
    {VLLM, PHASE_LEAVE, "/shutdown_weight_transfer_engine", NCCL, ALWAYS},
    {VLLM, PHASE_LEAVE, "own_destroy", EXTENSION, ALWAYS},
    {VLLM, PHASE_RESUME, "/resume", ANY_MEANS, ALWAYS},
    {VLLM, PHASE_RESUME, "/weight_info", ANY_MEANS, ALWAYS},

    {SGLANG, PHASE_CHECK, "/model_info", DISK | NCCL, ALWAYS},
    {SGLANG, PHASE_CHECK, "/ready", DISK | NCCL, ALWAYS},
    {SGLANG, PHASE_CHECK, "/hicache/storage-backend", DISK | NCCL, ALWAYS},
    {SGLANG, PHASE_DRAIN, "/abort_request", DISK | NCCL, IF_CARRIED},
    {SGLANG, PHASE_PAUSE, "/pause_generation", DISK | NCCL, IF_KEPT},
    {SGLANG, PHASE_JOIN, "/end_weight_update", 0, ALWAYS},
    {SGLANG, PHASE_JOIN, "/destroy_weights_update_group", 0, ALWAYS},
    {SGLANG, PHASE_JOIN, "/init_weights_update_group", NCCL, ALWAYS},
    {SGLANG, PHASE_TRANSFER, "/update_weights_from_disk", DISK | EXTENSION, ALWAYS},
    {SGLANG, PHASE_TRANSFER, "/begin_weight_update", NCCL, ALWAYS},
    {SGLANG, PHASE_TRANSFER, "/update_weights_from_distributed", NCCL, ALWAYS},
    {SGLANG, PHASE_TRANSFER, "/update_weight_version", NCCL, IF_STREAMED},
    {SGLANG, PHASE_TRANSFER, "/end_weight_update", NCCL, ALWAYS},
    {SGLANG, PHASE_FLUSH, "/flush_cache", DISK | NCCL, ALWAYS},
    {SGLANG, PHASE_VERIFY, "/model_info", DISK | NCCL, ALWAYS},
    {SGLANG, PHASE_LEAVE, "/destroy_weights_update_group", NCCL, ALWAYS},
    {SGLANG, PHASE_RESUME, "/continue_generation", DISK | NCCL, IF_KEPT},
};

const char *call_fault_name(enum call_fault fault)
{
    static const char *const names[] = {"none", "failure",    "busy",    "refusal", "swallowed",    "hang",
                                        "late", "reply lost", "silence", "restart", "restart after"};
    return names[fault];
}

static struct node *any_node(void)
{
    return &nodes[random_below(node_count - 1)];
}

void faults_operate(const char *action, size_t node)
{
    char body[160];
    snprintf(body, sizeof body, "{\"action\":\"%s\",\"url\":\"%s\",\"version\":\"%s\"}", action, nodes[node].url,
             world.daemon ? world.daemon->fleet->weights->version : "0");
    front_post("/tailgate/v1/replicas", body, NULL, NULL);
}

static void restart_one(void)
{
    node_restart(any_node());
}

static void freeze_one(void)
{
    struct node *node = any_node();
    uint64_t span_ns = random_below(3 * PHASE_TIMEOUT_NS / 2);
    node->frozen_until_ns = MAX(node->frozen_until_ns, world.now_ns + span_ns);
    later(span_ns, nodes_poke, NULL);
}

static void fill_disk(void)
{
    world.disk_full_until_ns = world.now_ns + random_below(2 * SECOND);
}

static void stall_disk(void)
{
    world.disk_stuck_until_ns = world.now_ns + random_below(3 * PHASE_TIMEOUT_NS / 2);
}

static void add_one(void)
{
    faults_operate("add", one_in(2) ? node_count - 1 : any_node()->index);
}

static void drain_one(void)
{
    faults_operate("drain", any_node()->index);
}

static void remove_one(void)
{
    faults_operate("remove", any_node()->index);
}

/* This operator vouches only for what is true, and will stay so. */
static void unfence_sound_ones(void)
{
    for (const struct node *node = nodes; world.daemon && node < nodes + node_count; node++) {
        const struct fleet *fleet = world.daemon->fleet;
        const struct engine *engine = fleet_find(fleet, str_from(node->url));
        if (!engine || !engine->weights->fence || !node->up || node->twin || node->work.count ||
            node->frozen_until_ns > world.now_ns || node_weights(node) != *fleet->weights->version - '0')
            continue;
        faults_operate("unfence", node->index);
        sightings[SIGHT_UNFENCED] += !engine->weights->fence;
    }
}

static const struct mishap {
    const char *name;
    void (*happen)(void);
    bool harmless; /* to requests */
} mishaps[] = {
    {"kill -9", host_kill_daemon, false},
    {"an engine restarts", restart_one, false},
    {"an engine freezes", freeze_one, false},
    {"the disk is full", fill_disk, true},
    {"the disk stalls", stall_disk, false},
    {"an engine is added", add_one, false},
    {"an engine is drained", drain_one, false},
    {"an engine is removed", remove_one, false},
    {"engines are unfenced", unfence_sound_ones, true},
    {"the caller leaves", trainer_leave, false},
    {"the caller repeats itself", trainer_repeat, true},
    {"the sender gives up", trainer_give_up, false},
    {"the sender stalls", trainer_stall, false},
};

static struct cell {
    const struct sync_step *step; /* with `fault`; or else `mishap` */
    const struct mishap *mishap;
    enum sync_mode mode;
    enum means means;
    enum sync_phase phase;
    enum call_fault fault;
    uint32_t hits;
} cells[MAX_CELLS];
static size_t cell_count;

static struct {
    struct cell *cell; /* NULL once it has been hit */
    size_t from_sync;
    uint64_t passes; /* chances that it lets go by */
    uint64_t rarity; /* of random faults; 0 for none */
    bool hid_topology, hides_twin, crowded;
} plan;

static void add_cells(enum sync_mode mode, enum means means)
{
    for (const struct sync_step *step = steps; step < steps + COUNT_OF(steps); step++) {
        bool occurs = step->means >> means & 1 && (step->needs != IF_KEPT || mode == MODE_KEEP) &&
                      (step->needs != IF_CARRIED || mode == MODE_CARRY);
        for (enum call_fault fault = CALL_FAILURE; occurs && fault < CALL_FAULTS; fault++)
            cells[cell_count++] = (struct cell){step, NULL, mode, means, step->phase, fault, 0};
    }
    for (enum sync_phase phase = PHASE_CHECK; phase < PHASE_DONE; phase++)
        for (size_t i = 0; i < COUNT_OF(mishaps) && (means != BY_DISK || (phase != PHASE_JOIN && phase != PHASE_LEAVE));
             i++)
            cells[cell_count++] = (struct cell){NULL, &mishaps[i], mode, means, phase, NO_FAULT, 0};
}

size_t faults_cell_count(void)
{
    bool listed = cell_count > 0;
    for (enum sync_mode mode = MODE_DRAIN; !listed && mode <= MODE_KEEP; mode++)
        for (enum means means = BY_DISK; means < (mode == MODE_ROLLING ? BY_NCCL : MEANS); means++)
            add_cells(mode, means);
    return cell_count;
}

static const char *describe(const struct cell *cell)
{
    static char text[256];
    snprintf(text, sizeof text, "%s by %s, in the phase %s: %s %s%s", sync_mode_name((int)cell->mode),
             (const char *const[]){"disk", "nccl", "extension"}[cell->means], sync_phase_name(cell->phase),
             cell->step ? call_fault_name(cell->fault) : cell->mishap->name, cell->step ? cell->step->name : "",
             !cell->step                     ? ""
             : cell->step->dialect == SGLANG ? " of SGLang"
                                             : " of vLLM");
    return text;
}

void faults_plan(void)
{
    struct cell *cell = plan.cell = &cells[world.seed % faults_cell_count()];
    bool alone = world.seed < cell_count;
    plan.hid_topology = false;
    plan.hides_twin = !alone && one_in(8);
    plan.crowded = one_in(6);
    plan.from_sync = random_between(1, 2);
    plan.passes = alone ? 0 : random_below(3);
    plan.rarity = alone ? 0 : UINT64_C(10) << random_below(4);

    struct setup *setup = &world.setup;
    *setup = (struct setup){.mode = cell->mode, .means = cell->means};
    setup->dialects = (cell->step ? cell->step->dialect : one_in(2) ? VLLM : SGLANG);
    setup->dialects |= one_in(3) ? VLLM | SGLANG : cell->means == BY_EXTENSION ? VLLM : 0;
    setup->escalation = (enum escalation)random_below(ESCALATE_ABORT_REQUESTS + 1);
    setup->max_staleness = one_in(3) ? (uint32_t)random_between(1, 2) : 0;
    setup->require_sync = one_in(6);
    setup->keep_groups = cell->phase != PHASE_JOIN && cell->phase != PHASE_LEAVE && one_in(2);
    setup->streams_buckets = (cell->step && cell->step->needs == IF_STREAMED) || one_in(3);
    setup->reports_sent = one_in(2);
    setup->one_folder = one_in(3);
    setup->hides_folder = !setup->one_folder && one_in(3);
    setup->slow_tokens = !alone && one_in(4);
    note("%s; escalation %s, staleness %u", describe(cell), escalation_name((int)setup->escalation),
         setup->max_staleness);
}

static bool hits_cell(void)
{
    if (world.sync_count < plan.from_sync || (plan.passes && plan.passes--))
        return false;
    plan.cell->hits++;
    plan.cell = NULL;
    return true;
}

static bool is_step(const struct sync_step *step, const struct http_call *call, enum sync_phase phase)
{
    return step->phase == phase && step->dialect == call->node->dialect && strcmp(step->name, call->name) == 0;
}

static void check_listed(const struct http_call *call, enum sync_phase phase)
{
    const struct engine *engine = fleet_find(world.daemon->fleet, str_from(call->node->url));
    bool listed = !engine || !engine->weights->updating || (call->route && call->route->serve == node_abort) ||
                  (phase <= PHASE_PAUSE && engine->errands.count); /* one that ends a stray pause */
    for (size_t i = 0; !listed && i < COUNT_OF(steps); i++)
        listed = is_step(&steps[i], call, phase);
    if (!listed)
        violation("%s in the phase %s is missing from the steps in faults.c", call->name, sync_phase_name(phase));
}

static enum call_fault pick_fault(const struct http_call *call)
{
    const struct sync *sync = world.daemon->syncs.catch_up ? world.daemon->syncs.catch_up : world.daemon->syncs.sync;
    const struct cell *cell = plan.cell;
    if (sync && call->body.len)
        check_listed(call, sync->machine.phase);
    if (world.calm)
        return NO_FAULT;
    if (sync && sync->purpose == PURPOSE_SYNC && cell && cell->step && is_step(cell->step, call, sync->machine.phase) &&
        hits_cell())
        return cell->fault;
    if (plan.crowded && call->route && call->route->serve == node_generate && one_in(4))
        return CALL_BUSY;
    bool describes = strcmp(call->name, "/server_info") == 0;
    if (describes && plan.hides_twin && call->node->twin && !world.sync_count && !world.daemon->syncs.plans.count)
        return CALL_FAILURE;
    if (!plan.rarity || !one_in(call->body.len ? plan.rarity : 8 * plan.rarity))
        return NO_FAULT;
    if (describes) { /* one that fails again is taken to be without this route */
        if (plan.hid_topology)
            return NO_FAULT;
        plan.hid_topology = true;
    }
    /* A generation has no deadline, and an engine's own verdict on one is passed on as it is. */
    static const enum call_fault for_generations[] = {CALL_BUSY, CALL_REPLY_LOST, CALL_RESTART};
    if (call->route && call->route->serve == node_generate)
        return for_generations[random_below(COUNT_OF(for_generations))];
    return (enum call_fault)random_between(CALL_FAILURE, CALL_FAULTS - 1);
}

enum call_fault faults_for_call(const struct http_call *call)
{
    enum call_fault fault = pick_fault(call);
    bool pushes_back = fault == CALL_BUSY && call->route && call->route->serve == node_generate;
    world.disturbed += fault != NO_FAULT && !pushes_back;
    return fault;
}

static void happen(void *arg)
{
    const struct mishap *mishap = arg;
    if (world.calm)
        return;
    note("MISHAP: %s", mishap->name);
    world.disturbed += !mishap->harmless;
    mishap->happen();
}

static void maybe_a_mishap(uint64_t rarity, uint64_t within_ns)
{
    if (rarity && one_in(rarity))
        later(random_below(within_ns), happen, (void *)&mishaps[random_below(COUNT_OF(mishaps))]);
}

void faults_on_phase(enum sync_phase phase)
{
    const struct cell *cell = plan.cell;
    if (world.calm)
        return;
    if (one_in(3))
        later(random_below(MILLISECOND), clients_send, NULL);
    maybe_a_mishap(plan.rarity / 2, one_in(2) ? 2 * MILLISECOND : 100 * MILLISECOND);
    if (!world.daemon->syncs.catch_up && cell && cell->mishap && cell->phase == phase && hits_cell())
        happen((void *)cell->mishap);
}

void faults_between_syncs(void)
{
    maybe_a_mishap(plan.rarity ? 2 : 0, POLL_NS);
}

const char *faults_missed(size_t cell)
{
    return cells[cell].hits ? NULL : describe(&cells[cell]);
}
