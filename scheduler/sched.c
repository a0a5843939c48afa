/*
 * Invariants: a job is in exactly one of the held list, its lane's queue and a replica's batch; it is in its group's
 * `running` list if it runs, and otherwise in `waiting`. Only begin_call() and end_call() change what is in flight.
 */
#include "scheduler/sched.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

#define REBASE_CHANGE 0.1 /* loads follow a group's expected length once it has moved by this share */

struct sched *sched_new(const struct sched_options *options, struct history *history, uint64_t last_wave)
{
    struct sched *s = mem_zalloc(sizeof *s);
    s->options = *options;
    s->policy = options->own_policy ? options->own_policy : policy_at(options->policy);
    s->planning = !s->policy->placer->place;
    plan_init(&s->plan);
    s->waves = (struct waves){.history = history,
                              .gap_ns = options->wave_gap_ns,
                              .max_jobs = options->wave_max_requests,
                              .last_serial = last_wave};
    for (size_t i = 0; i < COUNT_OF(s->lanes); i++)
        queue_init(&s->lanes[i].queue);
    return s;
}

void sched_free(struct sched *s)
{
    if (!s)
        return;
    waves_free(&s->waves);
    plan_free(&s->plan);
    for (size_t i = 0; i < COUNT_OF(s->lanes); i++)
        queue_free(&s->lanes[i].queue);
    for (size_t i = 0; i < s->replica_count; i++) {
        replica_free(s->replicas[i]);
        free(s->replicas[i]);
    }
    free(s->replicas);
    free(s->ready);
    free(s);
}

struct replica *sched_add_replica(struct sched *s)
{
    struct replica *replica = mem_zalloc(sizeof *replica);
    replica_init(replica, (uint32_t)s->replica_count++);
    replica->unit = replica->id;
    s->replicas = mem_resize(s->replicas, s->replica_count * sizeof(struct replica *));
    s->ready = mem_resize(s->ready, s->replica_count * sizeof(struct replica *));
    return s->replicas[replica->id] = replica;
}

void sched_refresh_lanes(struct sched *s, uint64_t now_ns, struct replica *replica)
{
    bool usable = replica->spec.availability != REPLICA_DOWN && !replica->leaving;
    uint32_t lanes = usable ? replica->spec.lanes << (replica->updated ? LANE_COUNT : 0) : 0;
    for (size_t i = 0; i < COUNT_OF(s->lanes); i++) {
        struct lane *lane = &s->lanes[i];
        if (lane->usable)
            lane->stranded_since_ns = now_ns;
        lane->usable = lane->usable + (lanes >> i & 1) - (replica->lanes >> i & 1);
    }
    replica->lanes = lanes;
}

void sched_set_replica(struct sched *s, uint64_t now_ns, struct replica *replica, struct replica_spec spec)
{
    spec.lanes &= (1U << LANE_COUNT) - 1;
    s->survey_due = true;
    replica->spec = spec;
    sched_refresh_lanes(s, now_ns, replica);
}

/* Once for all the replicas that have changed together, since it looks at each. */
static void survey_if_due(struct sched *s)
{
    if (s->planning && s->survey_due)
        plan_survey(s);
    s->survey_due = false;
}

void sched_sample(struct sched *s, uint64_t now_ns, struct replica *replica, const struct replica_sample *sample)
{
    LIST_FOR_EACH (wave, &s->waves.lists[WAVE_ACTIVE], struct wave, link)
        wave_stats_sample(&wave->stats, replica, sample, now_ns);
    replica_take_sample(replica, sample, now_ns);
    if (s->planning && !replica->plan.review_ns) /* its pace may be known only now */
        plan_book_review(&s->plan, now_ns, replica, true);
}

uint32_t sched_cap(const struct sched *s, const struct replica *replica)
{
    return s->options.max_inflight ? s->options.max_inflight : replica->spec.slots;
}

struct prediction sched_predict(const struct sched *s, const struct job *job)
{
    if (job->spec.exact_tokens)
        return (struct prediction){MIN(job->spec.exact_tokens, job->spec.max_tokens), PREDICTED_BY_HINT};
    struct prediction prediction = predict_length(&job->group->evidence, &s->recent, job->spec.max_tokens);
    prediction.tokens = fmax(prediction.tokens, job->held_tokens);
    return prediction;
}

static struct queue *queue_of(struct sched *s, const struct job *job)
{
    return &sched_lane_of(s, job)->queue;
}

void sched_enqueue(struct sched *s, uint64_t now_ns, struct job *job)
{
    job->state = JOB_QUEUED;
    survey_if_due(s);
    if (s->planning)
        plan_job_queued(s, now_ns, job);
    gate_sort(&s->gate, job);
    job->rank = s->policy->rank(job);
    queue_add(queue_of(s, job), job, now_ns);
    s->queued++;
}

static void rerank(struct sched *s, struct job *job)
{
    if (job->state == JOB_QUEUED)
        queue_rerank(queue_of(s, job), job, s->policy->rank(job));
}

static void rerank_group(struct sched *s, struct group *group)
{
    LIST_FOR_EACH (job, &group->waiting, struct job, sibling_link)
        rerank(s, job);
}

void sched_submit(struct sched *s, uint64_t now_ns, struct job *job, const struct job_spec *spec)
{
    assert(spec->lane < LANE_COUNT && spec->width > 0);
    *job = (struct job){.spec = *spec, .serial = ++s->last_serial, .arrived_ns = now_ns};
    job->cohort = s->gate.cohort + s->gate.closed;
    job->spec.prompt = STR_NONE;
    job->spec.wave = job->spec.group = NULL;
    if (s->policy->needs != HINT_EXACT_TOKENS)
        job->spec.exact_tokens = 0;
    waves_join(&s->waves, job, spec, now_ns);

    struct group *group = job->group;
    if (spec->predicted_tokens > group->evidence.hint_tokens || job->spec.exact_tokens > group->longest_exact_tokens) {
        group->evidence.hint_tokens = MAX(group->evidence.hint_tokens, spec->predicted_tokens);
        group->longest_exact_tokens = MAX(group->longest_exact_tokens, job->spec.exact_tokens);
        rerank_group(s, group);
    }
    if (!group->probed && !group->probe && !job_is_scoring(job))
        group->probe = job;
    list_append(&group->waiting, &job->sibling_link);
    job->prediction = sched_predict(s, job);
    if (s->planning)
        plan_job_arrived(job, spec->prompt);
    if (s->gate.closed && !s->gate.released) {
        job->state = JOB_HELD;
        list_append(&s->held, &job->queue_link);
    } else {
        sched_enqueue(s, now_ns, job);
    }
}

static void begin_call(struct sched *s, uint64_t now_ns, struct job *job, struct replica *replica)
{
    queue_remove(queue_of(s, job), job, true);
    s->queued--;
    s->running++;
    s->in_flight += job->spec.width;
    job->state = JOB_RUNNING;
    list_remove(&job->group->waiting, &job->sibling_link);
    list_append(&job->group->running, &job->sibling_link);

    struct prediction prediction = sched_predict(s, job);
    if (!job->held_tokens)
        job->first_weights = s->gate.weights + gate_is_later(&s->gate, job);
    if (!job->first_sent_ns) {
        job->first_sent_ns = now_ns;
        job->prediction = prediction;
    }
    replica->last_admission = ++s->admissions;
    replica_add_job(replica, job, now_ns);
    replica_expect(replica, job, prediction.tokens);
    wave_stats_call_began(&job->group->wave->stats, job);
}

static void end_call(struct sched *s, uint64_t now_ns, struct job *job, double made_tokens)
{
    if (s->planning || job->plan.cut != CUT_NONE)
        plan_call_ended(&s->plan, job);
    wave_stats_call_ended(&job->group->wave->stats, job, made_tokens, now_ns);
    replica_remove_job(job->replica, job, made_tokens, now_ns);
    list_remove(&job->group->running, &job->sibling_link);
    if (s->planning && !job->replica->plan.review_ns)
        plan_book_review(&s->plan, now_ns, job->replica, true);
    job->run_ns += now_ns - job->sent_ns;
    s->running--;
    s->in_flight -= job->spec.width;
}

void sched_requeue(struct sched *s, uint64_t now_ns, struct job *job, uint32_t made_tokens, enum requeue_cause cause)
{
    assert(job->state == JOB_RUNNING);
    end_call(s, now_ns, job, made_tokens);
    job->held_tokens += made_tokens;
    job->group->wave->stats.cuts += cause == REQUEUE_CUT;
    job->avoid = cause == REQUEUE_FAULT ? job->replica : NULL;
    list_append(&job->group->waiting, &job->sibling_link);
    sched_enqueue(s, now_ns, job);
}

/* One that already runs will tell soonest. */
static void replace_probe(struct sched *s, struct group *group)
{
    group->probe = NULL;
    const struct list *lists[] = {&group->running, &group->waiting};
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        LIST_FOR_EACH (job, lists[i], struct job, sibling_link) {
            if (!job_is_scoring(job)) {
                group->probe = job;
                rerank(s, job);
                return;
            }
        }
    }
}

static void rebase_loads(struct sched *s, struct group *group)
{
    double expected = predict_length(&group->evidence, &s->recent, NO_TOKEN_LIMIT).tokens;
    if (fabs(expected - group->expected_tokens) <= REBASE_CHANGE * group->expected_tokens)
        return;
    group->expected_tokens = expected;
    LIST_FOR_EACH (job, &group->running, struct job, sibling_link)
        replica_expect(job->replica, job, sched_predict(s, job).tokens);
}

static void learn(struct sched *s, struct job *job, const struct job_result *result)
{
    struct group *group = job->group;
    uint32_t tokens = (uint32_t)MIN(result->output_tokens / job->spec.width, UINT32_MAX);
    bool counts = tokens && result->ending != JOB_FAILED && !job_is_scoring(job);
    bool ran_out = counts && result->ending != JOB_ABORTED, changed = false;
    if (counts) {
        bool lower_bound = result->ending != JOB_FINISHED;
        lengths_add(&group->evidence.siblings, tokens, lower_bound);
        predict_note_recent(&s->recent, tokens, lower_bound);
        /* A stub of an aborted sample must not make an unseen prompt look short in the next wave. */
        if (ran_out || tokens > job->prediction.tokens)
            lengths_add(&group->unsaved, tokens, lower_bound);
        changed = tokens > group->longest_tokens;
        group->longest_tokens = MAX(group->longest_tokens, tokens);
        rebase_loads(s, group);
    }
    if (counts && job->mark.hash == group->mark.hash) {
        group->shortest_tokens = MIN(group->shortest_tokens, tokens);
        conversations_add(&s->waves.conversations, group);
    }
    if (group->probe == job && ran_out) {
        group->probe = NULL;
        group->probed = changed = true;
    } else if (group->probe == job) {
        replace_probe(s, group);
    }
    if (changed)
        rerank_group(s, group);
}

void sched_end(struct sched *s, uint64_t now_ns, struct job *job, const struct job_result *result)
{
    assert(job->state != JOB_ENDED);
    if (job->state == JOB_RUNNING) {
        double made = (double)result->output_tokens / job->spec.width - job->held_tokens;
        end_call(s, now_ns, job, result->ending == JOB_FAILED ? 0 : fmax(made, 0));
    } else {
        list_remove(&job->group->waiting, &job->sibling_link);
        if (job->state == JOB_HELD) {
            list_remove(&s->held, &job->queue_link);
        } else {
            queue_remove(queue_of(s, job), job, false);
            s->queued--;
        }
    }
    job->state = JOB_ENDED;
    learn(s, job, result);
    if (s->planning)
        plan_job_ended(s, now_ns, job, result);
    wave_stats_job_ended(&job->group->wave->stats, job, result, now_ns);
    waves_leave(&s->waves, job, now_ns);
}

/* A job wider than a cap runs alone. */
static bool fits(uint64_t in_flight, uint32_t width, uint32_t cap)
{
    return !in_flight || in_flight + width <= cap;
}

static bool fits_fleet(const struct sched *s, const struct job *job)
{
    uint32_t cap = s->options.max_inflight_total;
    return !cap || s->policy->uncapped || fits(s->in_flight, job->spec.width, cap);
}

/* Fills s->ready. Replicas of the `reserved` lanes are being left to empty for a wide job that goes first. */
static size_t find_ready(struct sched *s, const struct job *job, uint32_t reserved)
{
    size_t count = 0;
    uint32_t lane = sched_lane_index(s, job);
    struct replica *last_resort = NULL;
    for (size_t i = 0; i < s->replica_count; i++) {
        struct replica *replica = s->replicas[i];
        if (replica->spec.availability != REPLICA_OPEN || !(replica->lanes >> lane & 1) || replica->lanes & reserved ||
            !(s->policy->uncapped || fits(replica->in_flight, job->spec.width, sched_cap(s, replica))))
            continue;
        if (replica == job->avoid)
            last_resort = replica;
        else
            s->ready[count++] = replica;
    }
    if (!count && last_resort)
        s->ready[count++] = last_resort;
    return count;
}

/* The head, among lanes not `passed`, that goes first. */
static struct job *first_head(const struct sched *s, uint32_t passed, bool *overdue)
{
    struct job *first = NULL;
    for (size_t i = 0; i < COUNT_OF(s->lanes); i++) {
        bool late;
        struct job *head = queue_head(&s->lanes[i].queue, &late);
        if (!head || !s->lanes[i].usable || passed >> i & 1)
            continue;
        /* Ranks alone would let one lane starve another, so within a wave the lane that has waited longest goes. */
        if (!first || head->group->wave->serial < first->group->wave->serial ||
            (head->group->wave == first->group->wave &&
             queue_oldest(&s->lanes[i].queue)->serial <
                 queue_oldest(&s->lanes[sched_lane_index(s, first)].queue)->serial)) {
            first = head;
            *overdue = late;
        }
    }
    return first;
}

static struct replica *place(struct sched *s, uint64_t now_ns, struct job **job, size_t count, bool overdue)
{
    if (s->planning)
        return plan_place(s, now_ns, job, count, overdue);
    (*job)->prefill_tokens = (*job)->spec.prompt_tokens + (*job)->held_tokens;
    return s->policy->placer->place(*job, s->ready, count);
}

static bool admit_one(struct sched *s, uint64_t now_ns, struct decision *decision)
{
    bool overdue = false;
    uint32_t blocked = 0;
    for (struct job *job; (job = first_head(s, blocked, &overdue)) && fits_fleet(s, job);) {
        size_t count = find_ready(s, job, blocked);
        struct replica *replica = count ? place(s, now_ns, &job, count, overdue) : NULL;
        if (replica) {
            begin_call(s, now_ns, job, replica);
            uint32_t chunk_tokens = s->planning ? plan_call_began(s, now_ns, job) : 0;
            *decision = (struct decision){DECIDE_SEND, job, job->group->wave, s->ready, count, overdue, chunk_tokens};
            return true;
        }
        blocked |= 1U << sched_lane_index(s, job);
    }
    return false;
}

/* When the lane's oldest job is given up on; 0 for never. */
static uint64_t give_up_ns(const struct sched *s, const struct lane *lane)
{
    const struct job *oldest = queue_oldest(&lane->queue);
    if (!oldest || lane->usable || s->gate.closed || !s->options.hold_timeout_ns)
        return 0;
    return MAX(oldest->queued_ns, lane->stranded_since_ns) + s->options.hold_timeout_ns;
}

bool sched_next(struct sched *s, uint64_t now_ns, struct decision *decision)
{
    survey_if_due(s);
    if (gate_is_releasing(s))
        gate_release_some(s, now_ns);
    if (gate_is_releasing(s))
        return false;
    while (s->gate.rolling && !s->plan.cuts.count && gate_free_one(s, now_ns))
        continue;
    struct job *cut = plan_next_cut(s, now_ns);
    if (cut) {
        *decision = (struct decision){.kind = DECIDE_CUT, .job = cut, .wave = cut->group->wave};
        return true;
    }
    if (s->queued && admit_one(s, now_ns, decision))
        return true;
    for (size_t i = 0; i < LANE_COUNT; i++) {
        uint64_t due = give_up_ns(s, &s->lanes[i]);
        if (due && now_ns >= due) {
            *decision = (struct decision){.kind = DECIDE_GIVE_UP, .job = queue_oldest(&s->lanes[i].queue)};
            return true;
        }
    }
    *decision = (struct decision){.kind = DECIDE_WAVE_ENDED, .wave = waves_end_one(&s->waves, now_ns)};
    return decision->wave != NULL;
}

uint64_t sched_wake_ns(const struct sched *s)
{
    uint64_t wake = gate_is_releasing(s) ? 1 : waves_wake_ns(&s->waves);
    if (s->running)
        keep_earlier(&wake, s->plan.review_ns);
    for (size_t i = 0; i < LANE_COUNT; i++)
        keep_earlier(&wake, give_up_ns(s, &s->lanes[i]));
    return wake;
}
