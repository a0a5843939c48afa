/* The check phase, while the fleet still serves: the checkpoint, then each engine, then the layout of ranks. */
#include "base/hash.h"
#include "base/log.h"
#include "engines/hindrances.h"
#include "engines/weights.h"
#include "sync/managed/driver.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define MARKER_POLL_NS (100 * MILLISECOND)

static bool holds_version(const struct participant *participant)
{
    const struct engine *engine = participant->engine;
    return engine->fleet->weights->managed && !engine->weights->observed &&
           str_is(str_from(engine_version(engine)), participant->sync->request.version);
}

static bool is_listed_for_disk(const struct participant *participant)
{
    const struct sync *sync = participant->sync;
    bool listed = sync->request.method == METHOD_DISK || json_is_true(sync->request.from_disk);
    for (struct str rest = json_elements(sync->request.from_disk), entry; !listed && json_next(&rest, NULL, &entry);) {
        char *url = json_string_dup(entry);
        listed = url && fleet_find(sync->fleet, str_from(url)) == participant->engine;
        free(url);
    }
    return listed;
}

/* Whether it can join this sync's collective. */
static bool can_join(const struct participant *participant, struct error *why_not)
{
    const struct sync_calls *calls = participant->engine->capabilities.kind->sync;
    const struct hindrance *hindrance = hindrance_to_joining(participant->engine);
    if (participant->sync->request.has_extension)
        return calls->extension || FAIL(why_not, "engines of its kind run no worker extension");
    if (!calls->native)
        return FAIL(why_not, "engines of its kind join no collective");
    return !hindrance || FAIL(why_not, "%s: %s", hindrance->what, hindrance->fix);
}

static void on_checked(void *arg, enum sequence_outcome outcome, const char *problem)
{
    struct participant *participant = arg;
    const struct hindrance *hindrance = outcome == SEQUENCE_DONE ? hindrance_to_syncs(participant->engine) : NULL;
    if (outcome == SEQUENCE_DONE && !hindrance && participant->via == VIA_DISK)
        hindrance = hindrance_to_disk_syncs(participant->engine);
    if (hindrance) {
        struct error why;
        error_set(&why, "%s: %s", hindrance->what, hindrance->fix);
        sync_report(participant, REPORT_FAILED, why.text);
    } else if (outcome == SEQUENCE_DONE && participant->via == VIA_GROUP) {
        sync_run_and_report(participant, participant->engine->capabilities.kind->sync->measure);
    } else {
        sync_report(participant, report_of(outcome), problem);
    }
}

static void check_engine(struct participant *participant)
{
    bool is_plan = participant->sync->purpose == PURPOSE_PLAN;
    struct error problem;
    participant->via = is_listed_for_disk(participant)   ? VIA_DISK
                       : can_join(participant, &problem) ? VIA_GROUP
                                                         : VIA_NOTHING;
    if (participant->via == VIA_NOTHING) {
        error_set(&problem, "%s; it can reload from disk, if from_disk lists it", problem.text);
        sync_blame(participant, problem.text);
        sync_report(participant, is_plan ? REPORT_OK : REPORT_FAILED, is_plan ? NULL : problem.text);
    } else if (is_plan && participant->via == VIA_DISK) { /* there may be no checkpoint to check yet */
        sync_report(participant, REPORT_OK, NULL);
    } else {
        sync_run(participant, participant->engine->capabilities.kind->sync->check, on_checked);
    }
}

static void on_refreshed(void *arg)
{
    struct participant *participant = arg;
    const struct engine *engine = participant->engine;
    /* A router whose model failed to load counts as dead, and a sync is what mends it. */
    bool reachable = engine->health != HEALTH_DEAD || (engine->weights->in_doubt && engine->capabilities.router);
    if (!reachable || !engine->capabilities.kind)
        sync_report(participant, REPORT_ABSENT, engine_problem(engine));
    else if (holds_version(participant) && !engine_topology(engine).lockstep)
        sync_report(participant, REPORT_CURRENT, NULL);
    else if (engine->health == HEALTH_ASLEEP)
        sync_report(participant, REPORT_FAILED, "it is asleep, and has no room for weights: wake it first");
    else if (!engine->capabilities.kind->sync)
        sync_report(participant, REPORT_FAILED, "it is of no known kind: add ?kind=vllm, sglang or llama to its URL");
    else if (participant->sync->request.mode == MODE_KEEP && !engine->capabilities.kind->sync->pause)
        sync_report(participant, REPORT_FAILED, "engines of its kind cannot freeze requests: use the mode carry");
    else
        check_engine(participant);
}

static void ask_engines(struct sync *sync)
{
    sync_set_timeout(sync, 0, NULL);
    if (!sync->machine.awaited)
        sync_end_phase(sync);
    FOR_EACH_PARTICIPANT (participant, sync) {
        if (sync->machine.aborted) {
            sync_report(participant, REPORT_OK, NULL);
        } else {
            prober_await(&participant->probe, participant->engine, on_refreshed, participant);
            prober_fill_gaps(participant->engine); /* it may step together with others, and not have said so */
        }
    }
}

static uint64_t time_left(const struct sync *sync)
{
    uint64_t now = clock_now(), deadline = sync->phase_began_ns + sync->coordinator->options.phase_timeout_ns;
    return deadline > now ? deadline - now : 0;
}

static void on_source_timeout(struct sync *sync)
{
    struct buf what = {0};
    sync->on_timeout = on_source_timeout; /* which the explanation goes by */
    sync_explain(sync, &what);
    sync_fail(sync, "after TAILGATE_SYNC_TIMEOUT, as tailgate's host sees it, %s", buf_text(&what));
    buf_free(&what);
    source_cancel(&sync->look);
    ask_engines(sync);
}

/* Engines may see what this host does not, so a path that is refused for being absent is let through the next time. */
static bool seems_mistyped(const struct sync *sync, const struct source_answer *answer)
{
    const struct fleet *fleet = sync->fleet;
    char **refused = &sync->coordinator->missing_path;
    if (sync->purpose != PURPOSE_SYNC || (sync->request.method != METHOD_DISK && !sync->request.from_disk.ptr))
        return false;
    bool mistyped = answer->absent && fleet->weights->path && fleet->weights->path_mark &&
                    strcmp(fleet->weights->version, sync->request.version) != 0 &&
                    source_paths_are_kin(fleet->weights->path, sync->request.path) &&
                    !str_is(str_from(*refused), sync->request.path);
    mem_replace(refused, mistyped ? sync->request.path : NULL);
    return mistyped;
}

static void on_source_seen(void *arg, const struct source_answer *answer)
{
    struct sync *sync = arg;
    const struct fleet *fleet = sync->fleet;
    if (answer->marker_missing && !sync->machine.aborted) {
        bool again = time_left(sync) > MARKER_POLL_NS;
        sync_set_timeout(sync, MIN(time_left(sync), MARKER_POLL_NS), again ? check_begin : on_source_timeout);
        return;
    }
    sync->path_mark = answer->mark;
    bool loaded_before = fleet->weights->managed && fleet->weights->path_mark &&
                         strcmp(fleet->weights->version, sync->request.version) == 0 &&
                         str_is(str_from(fleet->weights->path), sync->request.path);
    bool needed = false;
    FOR_EACH_PARTICIPANT (participant, sync)
        needed |= !holds_version(participant);
    if (answer->problem)
        sync_fail(sync, "%s", answer->problem);
    else if (seems_mistyped(sync, answer))
        sync_fail(sync,
                  "there is no %s on tailgate's host, which saw the last checkpoint at %s: check the path, or use "
                  "wait_for if it is still being written. If only the engines can see it, send the same sync again",
                  sync->request.path, fleet->weights->path);
    else if (loaded_before && (needed || answer->mark) && answer->mark != fleet->weights->path_mark)
        sync_fail(sync,
                  "the weights in %s have changed or gone since version %s was loaded from there; other weights need "
                  "another version",
                  sync->request.path, sync->request.version);
    ask_engines(sync);
}

void check_begin(struct sync *sync)
{
    const struct sync_request *request = &sync->request;
    if (!request->path || sync->purpose == PURPOSE_PLAN) {
        ask_engines(sync);
        return;
    }
    sync_set_timeout(sync, time_left(sync), on_source_timeout);
    source_look(&sync->look, sync->coordinator->disk,
                &(struct source_question){request->path, request->wait_for, request->publish, NULL}, on_source_seen,
                sync);
}

static bool step_together(const struct participant *a, const struct participant *b)
{
    const struct topology *one = &a->ranks.topology, *other = &b->ranks.topology;
    return one->lockstep && other->lockstep && one->deployment && str_is(str_from(other->deployment), one->deployment);
}

/* A pause of ranks that step together ends only when each has been asked. So it is all of them, or none. */
static void settle_unit(struct sync *sync, struct participant *first)
{
    uint32_t present = 0, expected = first->ranks.topology.deployment_ranks;
    bool all_current = true, all_there = true;
    FOR_EACH_PARTICIPANT (participant, sync) {
        if (!step_together(first, participant))
            continue;
        member_of(participant)->unit = (size_t)(first - sync->participants);
        all_there &= member_of(participant)->result == MEMBER_UNTOUCHED;
        present += member_of(participant)->result == MEMBER_UNTOUCHED ? participant->ranks.topology.ranks : 0;
        all_current &= holds_version(participant) && member_of(participant)->result != MEMBER_ABSENT;
    }
    all_there &= present >= expected;
    struct error problem;
    error_set(&problem, "the ranks of its deployment, %s, step together, and only %u of them can be reached",
              first->ranks.topology.deployment, present);
    FOR_EACH_PARTICIPANT (participant, sync) {
        if (!step_together(first, participant) || (all_there && !all_current))
            continue;
        member_of(participant)->result = all_current ? MEMBER_CURRENT : MEMBER_ABSENT;
        if (!all_current)
            sync_blame(participant, problem.text);
    }
}

static void find_groups(struct sync *sync)
{
    FOR_EACH_PARTICIPANT (participant, sync) {
        if (!is_due(participant) || participant->via != VIA_GROUP)
            continue;
        const char *kind = participant->engine->capabilities.kind->sync->group_kind;
        size_t i = 0;
        while (i < sync->group_count && strcmp(sync->groups[i].kind, kind) != 0)
            i++;
        sync->group_count = MAX(sync->group_count, i + 1);
        sync->groups[i].kind = kind;
        participant->group = &sync->groups[i];
    }
}

uint64_t group_layout(const struct sync *sync, const struct sync_group *group)
{
    const struct sync_request *request = &sync->request;
    uint64_t packing = request->has_extension ? 1 : request->packed ? request->buffer_bytes : 0;
    return (group->members & ~UINT64_C(0xffffffff)) |
           (uint32_t)hash_str((struct str){(const char *)&packing, sizeof packing}, 0) | 1;
}

/* NCCL does not reconcile its settings between ranks, and a group whose ranks differ hangs. */
static void find_needs(struct sync *sync, struct sync_group *group)
{
    const struct engine *first = NULL;
    FOR_EACH_PARTICIPANT (participant, sync) {
        if (participant->group != group)
            continue;
        struct nccl_needs needs = engine_nccl_needs(participant->engine);
        if (first && (needs.cumem != group->nccl.cumem || needs.channels != group->nccl.channels))
            sync_fail(sync,
                      "%s and %s set %s differently, so their group would hang: start them with the same %s, or list "
                      "one of them in from_disk",
                      first->url, participant->engine->url,
                      needs.cumem != group->nccl.cumem ? "NCCL_CUMEM_ENABLE" : "NCCL_MAX_NCHANNELS",
                      needs.cumem != group->nccl.cumem ? "--enable-symm-mem and --moe-a2a-backend"
                                                       : "--enable-deterministic-inference and --tp-size");
        first = first ? first : participant->engine;
        group->nccl = needs;
        group->on_rocm = participant->engine->capabilities.parallelism.on_rocm;
    }
    group->limits_dtypes = strcmp(group->kind, "vllm") == 0 && !sync->request.has_extension;
}

bool check_bucket(const struct sync *sync, const struct bucket *bucket, struct error *error)
{
    for (const struct sync_group *group = sync->groups; group < sync->groups + sync->group_count; group++)
        if (group->limits_dtypes && !sync->request.packed && !manifest_fits_unpacked(bucket, group->on_rocm, error))
            return false;
    return manifest_agrees(&sync->coordinator->manifest, bucket, error);
}

static void lay_out(struct sync *sync, struct sync_group *group)
{
    struct buf holders = {0};
    FOR_EACH_PARTICIPANT (participant, sync) {
        struct rank_holder *holder = &participant->ranks;
        if (participant->group == group)
            buf_add(&holders, &holder, sizeof(struct rank_holder *));
    }
    struct error error;
    group->world_size = ranks_lay_out((struct rank_holder **)holders.ptr, holders.len / sizeof(struct rank_holder *),
                                      sync->request.counts_sender, &error);
    buf_free(&holders);
    if (!group->world_size)
        sync_fail(sync, "%s", error.text);
    find_needs(sync, group);
    group->takes_unique_id = strcmp(group->kind, "vllm") == 0;
    FOR_EACH_PARTICIPANT (participant, sync) {
        if (participant->group != group)
            continue;
        group->members += hash_str(str_from(participant->engine->url),
                                   (uint64_t)participant->ranks.rank_offset << 32 | group->world_size);
        group->takes_unique_id &= engine_can(participant->engine, CAN_JOIN_BY_UNIQUE_ID);
        group->kept = participant->engine->weights->group.name;
    }
    FOR_EACH_PARTICIPANT (participant, sync) {
        const struct membership *held = &participant->engine->weights->group;
        if (participant->group == group &&
            (held->layout >> 32 != group->members >> 32 || !str_is(str_from(held->name), group->kept)))
            group->kept = NULL;
    }
}

static void take_topology(struct sync *sync)
{
    uint64_t sum = 0;
    FOR_EACH_PARTICIPANT (participant, sync)
        if (is_due(participant) && participant->group)
            sum += hash_str(str_from(participant->group->kept), participant->group->members);
    snprintf(sync->topology, sizeof sync->topology, "%016" PRIx64, sum);
}

static void assign(struct participant *participant)
{
    struct sync *sync = participant->sync;
    const struct sync_group *group = participant->group;
    const struct rendezvous *rendezvous = request_group(&sync->request, group->kind);
    bool reused = rendezvous && group->kept && strcmp(group->kept, rendezvous->name) == 0;
    if (!rendezvous)
        sync_fail(sync, "the field groups lacks the kind \"%s\", which %s is of", group->kind,
                  participant->engine->url);
    else if (rendezvous->unique_id && !sync->request.has_extension &&
             !engine_can(participant->engine, CAN_JOIN_BY_UNIQUE_ID) &&
             release_is_known(participant->engine->capabilities.kind, participant->engine->capabilities.release))
        sync_fail(sync, "vLLM takes nccl_unique_id_b64 only from 0.31: give master_address and master_port");
    else if (reused && participant->engine->weights->group.layout != group_layout(sync, group))
        sync_fail(sync, "the group %s was formed with other values of packed, buffer_bytes or extension", group->kept);
    participant->task.group = rendezvous;
    participant->task.rank_offset = participant->ranks.rank_offset;
    participant->task.world_size = group->world_size;
    member_of(participant)->joins = !reused;
    member_of(participant)->leaves = !sync->request.keep_groups;
}

static void check_order(struct sync *sync)
{
    const struct sync_request *request = &sync->request;
    uint32_t total = request->counts_sender;
    for (size_t i = 0; i < sync->group_count; i++)
        total += sync->groups[i].world_size - request->counts_sender;
    if (request->world_size && sync->group_count && request->world_size != total)
        sync_fail(sync, "world_size is %u, and the engines that lack this version make it %u, %s the sender",
                  request->world_size, total, request->counts_sender ? "with" : "without");
    if (sync->purpose == PURPOSE_PLAN)
        return;
    bool moves = sync_machine_count(&sync->machine, MEMBER_UNTOUCHED) > 0; /* not if it repeats one that committed */
    if (moves && request->topology && strcmp(request->topology, sync->topology) != 0)
        sync_fail(sync, "the fleet has changed since the plan was made: ask for another");
    bool same_model = false;
    FOR_EACH_PARTICIPANT (participant, sync) {
        same_model |= participant->engine->weights->version != NULL;
        if (participant->group)
            assign(participant);
    }
    if (!same_model)
        manifest_free(&sync->coordinator->manifest);
    struct error error;
    for (size_t i = 0; i < request_bucket_count(request); i++)
        if (!check_bucket(sync, request_bucket(request, i), &error))
            sync_fail(sync, "%s", error.text);
}

/* Carrying gives the same samples as keeping does, and needs nothing to stay inside an engine. */
static void choose_mode(struct sync *sync)
{
    FOR_EACH_PARTICIPANT (participant, sync) {
        const struct hindrance *hindrance =
            sync->mode == MODE_KEEP && is_due(participant) ? hindrance_to_keeping(participant->engine) : NULL;
        if (!hindrance)
            continue;
        log_info("sync to %s: %s: %s", sync->request.version, participant->engine->url, hindrance->what);
        sync->mode = MODE_CARRY;
    }
}

void check_end(struct sync *sync)
{
    for (struct str rest = json_elements(sync->request.from_disk), entry; json_next(&rest, NULL, &entry);) {
        char *url = json_string_dup(entry);
        if (!url || !fleet_find(sync->fleet, str_from(url)))
            sync_fail(sync, "from_disk lists %.*s, which is no engine of the fleet", STR_ARG(entry));
        free(url);
    }
    if (sync->machine.aborted)
        return;
    FOR_EACH_PARTICIPANT (participant, sync) {
        participant->ranks = (struct rank_holder){participant->engine->url, engine_topology(participant->engine), 0};
        /* It has shown the right label since it was asked, and is serving. A catch-up is no reason to drain. */
        if (sync->purpose == PURPOSE_CATCH_UP && is_due(participant) && !participant->ranks.topology.lockstep &&
            holds_version(participant))
            member_of(participant)->result = MEMBER_CURRENT;
    }
    sync->machine.publishes = sync->request.publish != NULL;
    FOR_EACH_PARTICIPANT (participant, sync)
        if (participant->ranks.topology.lockstep &&
            member_of(participant)->unit == (size_t)(participant - sync->participants))
            settle_unit(sync, participant);
    find_groups(sync);
    for (size_t i = 0; i < sync->group_count; i++)
        lay_out(sync, &sync->groups[i]);
    take_topology(sync);
    choose_mode(sync);
    if (!sync->machine.aborted)
        check_order(sync);
}
