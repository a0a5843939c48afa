/*
 * The scheduler sees what the daemon would show it, as late as the daemon would: a call takes half a round trip to
 * reach its engine and its answer another half, and progress is known only from polls and answers.
 */
#include "sim/offline/state.h"

#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define TURN_BYTES 64 /* of the text that stands for a prompt */
#define HISTORY_DECAY 0.5

static struct replica *place_pinned(struct sched *s, struct offer *offer)
{
    (void)s;
    return offer->replicas[CONTAINER_OF(offer->job, struct episode, job)->group_index % offer->count];
}

const struct policy policy_pinned_groups = {"pinned_groups", .uncapped = true, .priority = priority_by_arrival,
                                            .place = place_pinned, .place_rule = "its group's replica"};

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

void replay_schedule(struct replay *r, struct event *event, enum event_kind kind, uint64_t at_ns)
{
    cancel(r, event);
    *event = (struct event){.kind = kind, .pending = true, .at_ns = MAX(at_ns, r->now_ns), .serial = ++r->last_serial};
    heap_push(&r->events, &event->node);
}

static void travel(struct replay *r, struct event *event, enum event_kind kind)
{
    replay_schedule(r, event, kind, r->now_ns + r->options->round_trip_ns / 2);
}

/* Puts down the call's tokens, as far as they are new, to the weights that the engine holds. */
static void count_tokens(const struct replay_engine *engine, struct sequence *sequence)
{
    struct episode *episode = CONTAINER_OF(sequence, struct episode, sequence);
    struct replay_wave *wave = episode->wave;
    uint32_t tokens = model_made(&engine->model, sequence) - episode->counted_tokens;
    if (!tokens)
        return;
    episode->counted_tokens += tokens;
    episode->first_version = MIN(episode->first_version, engine->version);
    episode->last_version = MAX(episode->last_version, engine->version);
    wave->oldest_version = MIN(wave->oldest_version, engine->version);
    wave->tokens += tokens;
    wave->version_sum += (double)tokens * engine->version;
}

static void send_answer(struct replay *r, const struct replay_engine *engine, struct sequence *sequence)
{
    count_tokens(engine, sequence);
    travel(r, &CONTAINER_OF(sequence, struct episode, sequence)->travel, EVENT_ANSWER);
}

/* Brings the engine up to the present, and sends off the answers that it has. Call it after changing the batch, too. */
static void run_engine(struct replay *r, struct replay_engine *engine, double at_least)
{
    model_advance(&engine->model, fmax(ns_to_seconds(r->now_ns), at_least));
    for (struct sequence *done; (done = model_take_finished(&engine->model));)
        send_answer(r, engine, done);
    double next = model_next_event(&engine->model);
    if (isfinite(next))
        replay_schedule(r, &engine->step, EVENT_STEP, (uint64_t)fmin(ceil(next * (double)SECOND), 0x1p63));
    else
        cancel(r, &engine->step);
}

void replay_set_paused(struct replay *r, struct replay_engine *engine, bool paused)
{
    const struct hardware *hardware = &engine->model.hardware;
    run_engine(r, engine, 0);
    engine->model.frozen = paused;
    run_engine(r, engine, 0);
    sched_set_replica(r->sched, r->now_ns, engine->replica,
                      (struct replica_spec){paused ? REPLICA_DOWN : REPLICA_OPEN, 1, hardware->slots,
                                            hardware->kv_tokens, true, true});
}

void replay_load_weights(struct replay_engine *engine, uint32_t version)
{
    model_flush(&engine->model);
    LIST_FOR_EACH (sequence, &engine->model.waiting, struct sequence, link)
        count_tokens(engine, sequence);
    engine->version = version;
}

/* The prompt's text only has to begin as the turn before it did, and as its siblings do. */
static void submit(struct replay *r, struct episode *episode)
{
    const struct turn *turn = episode->turn;
    r->prompt.len = 0;
    for (const struct turn *part = episode->first; part <= turn; part++) {
        uint64_t block[TURN_BYTES / sizeof(uint64_t)] = {turn->group->order, part == episode->first ? 0 : part->line,
                                                         episode->wave->lap};
        buf_add(&r->prompt, block, sizeof block);
    }
    struct job_spec spec = {
        .prompt = buf_str(&r->prompt),
        .wave = episode->wave->name,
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
        .own_key = 2 * (episode->wave->key + (uint64_t)(episode - episode->wave->episodes)),
        .shared_key = shares ? 2 * (episode->wave->key + episode->group_index) + 1 : 0,
        .shared_tokens = shares ? episode->shared_tokens : 0,
    };
    episode->counted_tokens = 0;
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
        struct placement placement = {job->replica, NULL, finished ? "finished" : "cut", job->sent_ns, r->now_ns,
                                      made,         false};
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
        replay_schedule(r, &episode->travel, EVENT_ARRIVE, r->now_ns + r->options->round_trip_ns + r->options->tool_ns);
    } else {
        episode->wave->mixed_episodes += episode->first_version != episode->last_version;
        episode->wave->episodes_left--;
    }
}

static void change_batch(struct replay *r, struct episode *episode, bool add)
{
    struct replay_engine *engine = &r->engines[episode->job.replica->id];
    run_engine(r, engine, 0);
    if (add) {
        model_add(&engine->model, &episode->sequence);
    } else if (episode->sequence.state != SEQUENCE_OUTSIDE) {
        model_remove(&engine->model, &episode->sequence);
        send_answer(r, engine, &episode->sequence);
    }
    run_engine(r, engine, 0);
}

static void poll_engine(struct replay *r, struct replay_engine *engine)
{
    const struct model *model = &engine->model;
    run_engine(r, engine, 0);
    struct replica_sample sample = {(double)model->running.count, (double)model->waiting.count,
                                    (double)model->kv_used / model->hardware.kv_tokens, (double)model->generated_tokens,
                                    (double)model->preemptions};
    if (!model->frozen) /* the daemon does not poll an engine that it is updating */
        sched_sample(r->sched, r->now_ns, engine->replica, &sample);
    if (r->records)
        record_step(r->records, &r->context, r->now_ns,
                    &(struct step_record){.replica = engine->replica, .state = "ready", .polled = true});
    replay_schedule(r, &engine->poll, EVENT_POLL, r->now_ns + r->options->poll_ns);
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
        struct replay_engine *engine = CONTAINER_OF(event, struct replay_engine, step);
        run_engine(r, engine, model_next_event(&engine->model)); /* whatever the rounding to nanoseconds */
        break;
    }
    case EVENT_POLL:
        poll_engine(r, CONTAINER_OF(event, struct replay_engine, poll));
        break;
    case EVENT_WAKE:
        break;
    }
}

void replay_decide(struct replay *r)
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
        replay_schedule(r, &r->wake, EVENT_WAKE, wake_ns);
}

void replay_turn(struct replay *r)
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
        replay_decide(r);
}

static const char *engine_name(void *arg, const struct replica *replica)
{
    return ((struct replay_engine *)arg)[replica->id].name;
}

static void start_engine(struct replay *r, size_t index)
{
    const struct replay_options *options = r->options;
    struct replay_engine *engine = &r->engines[index];
    model_init(&engine->model, options->fleet[index]);
    snprintf(engine->name, sizeof engine->name, "replica-%zu", index);
    engine->replica = sched_add_replica(r->sched);
    replay_set_paused(r, engine, false);
    if (options->poll_ns)
        replay_schedule(r, &engine->poll, EVENT_POLL, r->now_ns + options->poll_ns * index / options->replica_count);
}

struct replay *replay_new(const struct input *input, const struct replay_options *options, const struct policy *policy,
                          uint64_t shuffle, struct buf *records)
{
    struct sched_options sched_options = {.own_policy = policy,
                                          .wave_max_requests = UINT32_MAX,
                                          .wave_gap_ns = options->tool_ns + 2 * options->round_trip_ns + 1};
    struct replay *r = mem_zalloc(sizeof *r);
    *r = (struct replay){
        .options = options,
        .input = input,
        .end = input_turns(input) + input_count(input),
        .shuffle = shuffle << 32, /* keeps the streams of two seeds apart */
        .history = {.capacity = UINT32_MAX, .decay = HISTORY_DECAY},
        .engines = mem_zalloc(options->replica_count * sizeof(struct replay_engine)),
        .events.before = sooner,
        .now_ns = 1, /* 0 stands for never */
        .records = records,
    };
    r->sched = sched_new(&sched_options, &r->history, 0);
    r->context = (struct record_context){r->sched, "simulated", 0, engine_name, r->engines};
    for (size_t i = 0; i < options->replica_count; i++)
        start_engine(r, i);
    return r;
}

void replay_free(struct replay *r)
{
    for (size_t i = 0; i < r->options->replica_count; i++)
        model_free(&r->engines[i].model);
    sched_free(r->sched);
    history_free(&r->history);
    heap_free(&r->events);
    buf_free(&r->prompt);
    free(r->engines);
    free(r);
}

struct wave_outcome replay_totals(const struct replay *r)
{
    struct wave_outcome sum = {.seconds = ns_to_seconds(r->now_ns), .calls = r->calls};
    for (size_t i = 0; i < r->options->replica_count; i++) {
        const struct model *model = &r->engines[i].model;
        sum.preemptions += model->preemptions;
        sum.prefilled_tokens += model->prefilled_tokens;
        sum.generated_tokens += model->generated_tokens;
        sum.idle_seconds += model_idle_seconds(model, sum.seconds) / (double)r->options->replica_count;
    }
    return sum;
}
