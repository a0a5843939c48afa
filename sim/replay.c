/*
 * The scheduler sees what the daemon would show it, as late as the daemon would: a call takes half a round trip to
 * reach its engine and its answer another half, and progress is known only from polls and answers.
 */
#include "sim/replay.h"

#include "base/hash.h"
#include "trace/record.h"

#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define ARRIVALS_PER_TURN 32 /* of the daemon's event loop */
#define TURN_BYTES 64        /* of the text that stands for a prompt */
#define HISTORY_DECAY 0.5

enum event_kind { EVENT_ARRIVE, EVENT_DELIVER, EVENT_ABORT, EVENT_ANSWER, EVENT_STEP, EVENT_POLL, EVENT_WAKE };

struct event {
    struct heap_node node;
    enum event_kind kind;
    bool pending;
    uint64_t at_ns, serial;
};

/* One sample, and the request of its present turn. */
struct episode {
    struct job job;
    struct sequence sequence;
    struct event travel, abort;
    const struct turn *first, *turn;
    size_t group_index;
    uint32_t shared_tokens;
    struct buf placements;
};

struct engine {
    struct model model;
    struct event step, poll;
    struct replica *replica;
    char name[32];
};

struct replay {
    const struct replay_options *options;
    const struct turn *end;
    struct sched *sched;
    struct engine *engines;
    struct heap events;
    struct event wake;
    uint64_t now_ns, last_serial, calls;
    size_t episodes_left;
    struct buf prompt, *records;
    struct record_context context;
};

static struct rank rank_equal(const struct job *job)
{
    (void)job;
    return (struct rank){.reason = "arrival"};
}

static struct replica *place_pinned(const struct job *job, struct replica *const *ready, size_t count)
{
    return ready[CONTAINER_OF(job, struct episode, job)->group_index % count];
}

const struct policy policy_pinned_groups = {.name = "pinned_groups",
                                            .uncapped = true,
                                            .rank = rank_equal,
                                            .placer = &(const struct placer){"its group's replica", place_pinned}};

static bool sooner(const struct heap_node *left, const struct heap_node *right)
{
    const struct event *a = CONTAINER_OF(left, struct event, node), *b = CONTAINER_OF(right, struct event, node);
    return a->at_ns != b->at_ns ? a->at_ns < b->at_ns : a->serial < b->serial;
}

static void cancel(struct replay *r, struct event *event)
{
    if (event->pending)
        heap_remove(&r->events, &event->node);
    event->pending = false;
}

static void schedule(struct replay *r, struct event *event, enum event_kind kind, uint64_t at_ns)
{
    cancel(r, event);
    *event = (struct event){.kind = kind, .pending = true, .at_ns = MAX(at_ns, r->now_ns), .serial = ++r->last_serial};
    heap_push(&r->events, &event->node);
}

static void travel(struct replay *r, struct event *event, enum event_kind kind)
{
    schedule(r, event, kind, r->now_ns + r->options->round_trip_ns / 2);
}

/* Brings the engine up to the present, and sends off the answers that it has. Call it after changing the batch, too. */
static void run_engine(struct replay *r, struct engine *engine, double at_least)
{
    model_advance(&engine->model, fmax(ns_to_seconds(r->now_ns), at_least));
    for (struct sequence *done; (done = model_take_finished(&engine->model));)
        travel(r, &CONTAINER_OF(done, struct episode, sequence)->travel, EVENT_ANSWER);
    double next = model_next_event(&engine->model);
    if (isfinite(next))
        schedule(r, &engine->step, EVENT_STEP, (uint64_t)fmin(ceil(next * (double)SECOND), 0x1p63));
    else
        cancel(r, &engine->step);
}

/* The prompt's text only has to begin as the turn before it did, and as its siblings do. */
static void submit(struct replay *r, struct episode *episode)
{
    const struct turn *turn = episode->turn;
    r->prompt.len = 0;
    for (const struct turn *part = episode->first; part <= turn; part++) {
        uint64_t block[TURN_BYTES / sizeof(uint64_t)] = {turn->group->order, part == episode->first ? 0 : part->line};
        buf_add(&r->prompt, block, sizeof block);
    }
    struct job_spec spec = {
        .prompt = buf_str(&r->prompt),
        .wave = turn->wave->text,
        .group = turn->group->text,
        .width = 1,
        .prompt_tokens = turn->prompt_tokens,
        .max_tokens = turn->max_tokens ? turn->max_tokens : NO_TOKEN_LIMIT,
        .predicted_tokens = turn->predicted_tokens,
        .exact_tokens = turn->output_tokens,
        .resumable = r->options->cutting != CUT_NEVER,
        .abortable = r->options->cutting == CUT_BY_ABORT,
    };
    sched_submit(r->sched, r->now_ns, &episode->job, &spec);
}

static void send_call(struct replay *r, struct episode *episode, uint32_t chunk_tokens)
{
    const struct turn *turn = episode->turn;
    uint32_t left = turn->output_tokens - episode->job.held_tokens;
    bool shares = r->options->shares_prompts && episode->shared_tokens <= turn->prompt_tokens;
    episode->sequence = (struct sequence){
        .prompt_tokens = turn->prompt_tokens + episode->job.held_tokens,
        .wanted_tokens = chunk_tokens ? MIN(chunk_tokens, left) : left,
        .own_key = 2 * (uint64_t)(r->end - episode->first),
        .shared_key = shares ? group_key(turn) * 2 + 1 : 0,
        .shared_tokens = shares ? episode->shared_tokens : 0,
    };
    r->calls++;
    travel(r, &episode->travel, EVENT_DELIVER);
}

static void record_ending(struct replay *r, struct episode *episode, bool truncated)
{
    struct request_record request = {
        .job = &episode->job,
        .route = "simulated",
        .placements = (const struct placement *)episode->placements.ptr,
        .placement_count = episode->placements.len / sizeof(struct placement),
        .status = 200,
        .finish_reason = truncated ? "length" : "stop",
        .prompt_tokens = episode->turn->prompt_tokens,
        .output_tokens = episode->turn->output_tokens,
    };
    record_request(r->records, &r->context, r->now_ns, &request);
    buf_free(&episode->placements);
}

static void take_answer(struct replay *r, struct episode *episode)
{
    struct job *job = &episode->job;
    const struct turn *turn = episode->turn;
    uint32_t made = episode->sequence.made_tokens;
    bool finished = job->held_tokens + made == turn->output_tokens, truncated = turn->output_tokens == turn->max_tokens;
    cancel(r, &episode->abort);
    if (r->records) {
        struct placement placement = {job->replica, NULL, finished ? "finished" : "cut", job->sent_ns, r->now_ns, made};
        buf_add(&episode->placements, &placement, sizeof placement);
    }
    if (!finished) {
        sched_requeue(r->sched, r->now_ns, job, made, REQUEUE_CUT);
        return;
    }
    sched_end(r->sched, r->now_ns, job,
              &(struct job_result){truncated ? JOB_TRUNCATED : JOB_FINISHED, turn->output_tokens});
    if (r->records)
        record_ending(r, episode, truncated);
    if (turn + 1 < r->end && same_sample(turn, turn + 1)) {
        episode->turn++;
        schedule(r, &episode->travel, EVENT_ARRIVE, r->now_ns + r->options->round_trip_ns + r->options->tool_ns);
    } else {
        r->episodes_left--;
    }
}

static void change_batch(struct replay *r, struct episode *episode, bool add)
{
    struct engine *engine = &r->engines[episode->job.replica->id];
    run_engine(r, engine, 0);
    if (add) {
        model_add(&engine->model, &episode->sequence);
    } else if (episode->sequence.state != SEQUENCE_OUTSIDE) {
        model_remove(&engine->model, &episode->sequence);
        travel(r, &episode->travel, EVENT_ANSWER);
    }
    run_engine(r, engine, 0);
}

static void poll_engine(struct replay *r, struct engine *engine)
{
    const struct model *model = &engine->model;
    run_engine(r, engine, 0);
    struct replica_sample sample = {(double)model->running.count, (double)model->waiting.count,
                                    (double)model->kv_used / model->hardware.kv_tokens, (double)model->generated_tokens,
                                    (double)model->preemptions};
    sched_sample(r->sched, r->now_ns, engine->replica, &sample);
    if (r->records)
        record_step(r->records, &r->context, r->now_ns,
                    &(struct step_record){.replica = engine->replica, .state = "ready", .polled = true});
    schedule(r, &engine->poll, EVENT_POLL, r->now_ns + r->options->poll_ns);
}

static void handle(struct replay *r, struct event *event)
{
    switch (event->kind) {
    case EVENT_ARRIVE:
        submit(r, CONTAINER_OF(event, struct episode, travel));
        break;
    case EVENT_DELIVER:
        change_batch(r, CONTAINER_OF(event, struct episode, travel), true);
        break;
    case EVENT_ABORT:
        change_batch(r, CONTAINER_OF(event, struct episode, abort), false);
        break;
    case EVENT_ANSWER:
        take_answer(r, CONTAINER_OF(event, struct episode, travel));
        break;
    case EVENT_STEP: {
        struct engine *engine = CONTAINER_OF(event, struct engine, step);
        run_engine(r, engine, model_next_event(&engine->model)); /* whatever the rounding to nanoseconds */
        break;
    }
    case EVENT_POLL:
        poll_engine(r, CONTAINER_OF(event, struct engine, poll));
        break;
    case EVENT_WAKE:
        break;
    }
}

static void take_decisions(struct replay *r)
{
    for (struct decision decision; sched_next(r->sched, r->now_ns, &decision);) {
        assert(decision.kind != DECIDE_GIVE_UP);
        if (decision.kind == DECIDE_SEND) {
            send_call(r, CONTAINER_OF(decision.job, struct episode, job), decision.chunk_tokens);
        } else if (decision.kind == DECIDE_CUT) {
            travel(r, &CONTAINER_OF(decision.job, struct episode, job)->abort, EVENT_ABORT);
        } else if (r->records) {
            struct wave_summary summary =
                wave_stats_summarise(&decision.wave->stats, r->sched->replicas, r->sched->replica_count);
            record_wave(r->records, &r->context, decision.wave, &summary, NULL);
        }
    }
    uint64_t wake_ns = sched_wake_ns(r->sched);
    if (wake_ns && !(r->wake.pending && r->wake.at_ns == wake_ns))
        schedule(r, &r->wake, EVENT_WAKE, wake_ns);
}

/* All that happens at one instant is one turn of the daemon's loop. */
static void run_turn(struct replay *r)
{
    bool told = false;
    r->now_ns = CONTAINER_OF(heap_top(&r->events), struct event, node)->at_ns;
    for (struct heap_node *top; (top = heap_top(&r->events));) {
        struct event *event = CONTAINER_OF(top, struct event, node);
        if (event->at_ns > r->now_ns)
            break;
        cancel(r, event);
        told |= event->kind != EVENT_DELIVER && event->kind != EVENT_ABORT && event->kind != EVENT_STEP;
        handle(r, event);
    }
    if (told)
        take_decisions(r);
}

struct arrival {
    uint64_t group_place, key;
    const struct turn *turn, *opening;
};

static int compare_arrivals(const void *left, const void *right)
{
    const struct arrival *a = left, *b = right;
    if (a->group_place != b->group_place)
        return a->group_place < b->group_place ? -1 : 1;
    return (a->key > b->key) - (a->key < b->key);
}

/* Groups arrive one after another, as trainers send them. */
static struct episode *schedule_arrivals(struct replay *r, const struct turn *first, const struct turn *end,
                                         uint64_t *shuffle)
{
    struct arrival *arrivals = mem_zalloc((size_t)(end - first) * sizeof *arrivals), next = {0};
    size_t count = 0;
    for (const struct turn *turn = first; turn < end; turn++) {
        next.turn = turn;
        next.key = *shuffle ? random_next(shuffle) : count;
        if (turn == first || turn->group != turn[-1].group)
            next = (struct arrival){*shuffle ? random_next(shuffle) : count, next.key, turn, turn};
        if (turn == first || !same_sample(turn, turn - 1))
            arrivals[count++] = next;
    }
    qsort(arrivals, count, sizeof *arrivals, compare_arrivals);
    struct episode *episodes = mem_zalloc(count * sizeof *episodes);
    for (size_t i = 0, group_index = 0; i < count; i++) {
        group_index += i && arrivals[i].opening != arrivals[i - 1].opening;
        episodes[i] = (struct episode){.first = arrivals[i].turn,
                                       .turn = arrivals[i].turn,
                                       .group_index = group_index,
                                       .shared_tokens = arrivals[i].opening->prompt_tokens};
        double share = (double)(i - i % ARRIVALS_PER_TURN) / (double)count;
        schedule(r, &episodes[i].travel, EVENT_ARRIVE, r->now_ns + (uint64_t)(share * (double)r->options->arrival_ns));
    }
    free(arrivals);
    r->episodes_left = count;
    return episodes;
}

void outcome_add(struct wave_outcome *into, const struct wave_outcome *from, double weight)
{
    into->seconds += weight * from->seconds;
    into->calls += weight * from->calls;
    into->preemptions += weight * from->preemptions;
    into->prefilled_tokens += weight * from->prefilled_tokens;
    into->generated_tokens += weight * from->generated_tokens;
}

/* Totals since the first wave began. */
static struct wave_outcome totals(const struct replay *r)
{
    struct wave_outcome sum = {.seconds = ns_to_seconds(r->now_ns), .calls = r->calls};
    for (size_t i = 0; i < r->options->replica_count; i++) {
        sum.preemptions += r->engines[i].model.preemptions;
        sum.prefilled_tokens += r->engines[i].model.prefilled_tokens;
        sum.generated_tokens += r->engines[i].model.generated_tokens;
    }
    return sum;
}

static struct wave_outcome run_wave(struct replay *r, const struct turn *first, const struct turn *end,
                                    uint64_t *shuffle)
{
    struct wave_outcome before = totals(r);
    struct episode *episodes = schedule_arrivals(r, first, end, shuffle);
    while (r->episodes_left)
        run_turn(r);
    struct wave_outcome after = totals(r);
    while (r->sched->waves.lists[WAVE_IDLE].count)
        run_turn(r);
    free(episodes);
    outcome_add(&after, &before, -1);
    return after;
}

static const char *engine_name(void *arg, const struct replica *replica)
{
    return ((struct engine *)arg)[replica->id].name;
}

static void start_engine(struct replay *r, size_t index)
{
    const struct replay_options *options = r->options;
    struct engine *engine = &r->engines[index];
    struct hardware hardware = options->fleet[index];
    model_init(&engine->model, hardware);
    snprintf(engine->name, sizeof engine->name, "replica-%zu", index);
    engine->replica = sched_add_replica(r->sched);
    sched_set_replica(r->sched, r->now_ns, engine->replica,
                      (struct replica_spec){REPLICA_OPEN, 1, hardware.slots, hardware.kv_tokens, true});
    if (options->poll_ns)
        schedule(r, &engine->poll, EVENT_POLL, r->now_ns + options->poll_ns * index / options->replica_count);
}

void replay_run(const struct input *input, const struct replay_options *options, const struct policy *policy,
                uint64_t shuffle, struct wave_outcome *outcomes, struct buf *records)
{
    const struct turn *turns = input_turns(input);
    struct history history = {.capacity = UINT32_MAX, .decay = HISTORY_DECAY};
    struct sched_options sched_options = {.own_policy = policy,
                                          .wave_max_requests = UINT32_MAX,
                                          .wave_gap_ns = options->tool_ns + 2 * options->round_trip_ns + 1};
    struct replay r = {
        .options = options,
        .end = turns + input_count(input),
        .sched = sched_new(&sched_options, &history, 0),
        .engines = mem_zalloc(options->replica_count * sizeof(struct engine)),
        .events.before = sooner,
        .now_ns = 1, /* 0 stands for never */
        .records = records,
    };
    r.context = (struct record_context){r.sched, "simulated", 0, engine_name, r.engines};
    for (size_t i = 0; i < options->replica_count; i++)
        start_engine(&r, i);
    shuffle <<= 32; /* keeps the streams of two seeds apart */
    for (size_t first = 0, end; first < input_count(input); first = end) {
        end = input_wave_end(input, first);
        *outcomes++ = run_wave(&r, turns + first, turns + end, &shuffle);
    }
    for (size_t i = 0; i < options->replica_count; i++)
        model_free(&r.engines[i].model);
    sched_free(r.sched);
    history_free(&history);
    heap_free(&r.events);
    buf_free(&r.prompt);
    free(r.engines);
}
