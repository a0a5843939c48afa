/* Estimates each replica's progress, pace and memory from what was sent to it and what its polls say. */
#include "scheduler/replica.h"

#include "base/vec.h"

#include <math.h>

#define PACE_GAIN 0.25 /* how far one observation moves the estimated pace */
#define PACE_OUTLIER 8 /* One observation counts as at most so many times that pace. */

/* Beyond these, a sample says more about a broken counter or other people's traffic than about our batch. */
#define MOST_STEPS_PER_SECOND 1e9
#define MOST_FOREIGN 100

#define TAKEN_IN_SHARE 0.9

static bool shorter(const struct heap_node *a, const struct heap_node *b)
{
    return CONTAINER_OF(a, struct job, shortest_node)->context_offset <
           CONTAINER_OF(b, struct job, shortest_node)->context_offset;
}

static bool longer(const struct heap_node *a, const struct heap_node *b)
{
    return CONTAINER_OF(a, struct job, longest_node)->context_offset >
           CONTAINER_OF(b, struct job, longest_node)->context_offset;
}

void replica_init(struct replica *replica, uint32_t id)
{
    *replica = (struct replica){.id = id, .shortest.before = shorter, .longest.before = longer};
    replica->sample = NO_SAMPLE;
}

void replica_free(struct replica *replica)
{
    heap_free(&replica->shortest);
    heap_free(&replica->longest);
}

double replica_steps_unseen(const struct replica *replica, uint64_t now_ns)
{
    return replica->in_flight ? replica->steps_per_second * ns_to_seconds(now_ns - replica->advanced_ns) : 0;
}

static double context_sum(const struct replica *replica, uint64_t now_ns)
{
    return replica->offset_sum + (replica->steps + replica_steps_unseen(replica, now_ns)) * replica->in_flight;
}

static void advance(struct replica *replica, uint64_t now_ns)
{
    double steps = replica_steps_unseen(replica, now_ns);
    if (replica->in_flight) {
        double seconds = ns_to_seconds(now_ns - replica->advanced_ns);
        replica->served.seconds += seconds;
        replica->served.sequence_seconds += seconds * replica->in_flight;
        replica->served.context_seconds +=
            seconds * (replica->offset_sum + (replica->steps + steps / 2) * replica->in_flight);
    }
    replica->steps += steps;
    replica->generated_tokens += steps * MIN(replica->in_flight, replica->spec.slots);
    replica->advanced_ns = now_ns;
}

static void learn_pace(struct replica *replica, double steps, uint64_t elapsed_ns)
{
    if (!(steps > 0) || !(steps <= MOST_STEPS_PER_SECOND * ns_to_seconds(elapsed_ns)))
        return;
    double pace = steps / ns_to_seconds(elapsed_ns);
    double known = replica->steps_per_second;
    replica->steps_per_second = known > 0 ? known + PACE_GAIN * (fmin(pace, PACE_OUTLIER * known) - known) : pace;
}

static struct stretch served_since(const struct replica *replica, const struct stretch *before)
{
    struct stretch stretch = replica->served;
    stretch_add(&stretch, before, -1);
    return stretch;
}

static double most_tokens(const struct job *job)
{
    return ((double)job->spec.prompt_tokens + job->spec.max_tokens) * job->spec.width;
}

void replica_add_job(struct replica *replica, struct job *job, uint64_t now_ns)
{
    advance(replica, now_ns);
    job->replica = replica;
    job->sent_ns = now_ns;
    job->load_tokens = 0;
    job->served_before = replica->served;
    job->counted_before = replica->gauges.counted;
    replica->served.prefill_tokens += job->prefill_tokens;
    job->context_offset = (double)job->spec.prompt_tokens + job->held_tokens - replica->steps;
    replica->in_flight += job->spec.width;
    replica->most_tokens += most_tokens(job);
    replica->offset_sum += job->context_offset * job->spec.width;
    heap_push(&replica->shortest, &job->shortest_node);
    heap_push(&replica->longest, &job->longest_node);
    if (replica->fit.cost.step > 0) { /* a wave does not begin at the pace of the last one's straggler */
        double seconds = step_seconds(&replica->fit.cost, MIN(replica->in_flight, replica->spec.slots),
                                      fmin(context_sum(replica, now_ns), replica_capacity(replica)));
        replica->steps_per_second = fmin(replica->steps_per_second, 1 / seconds);
    }
}

void replica_remove_job(struct replica *replica, struct job *job, double made_tokens, uint64_t now_ns)
{
    advance(replica, now_ns);
    replica->quiet_samples = 0;
    replica->proved_ns = made_tokens > 0 ? now_ns : replica->proved_ns;
    replica_share(replica, job, 0);
    if (made_tokens > 1)
        gauges_check_call(replica, job, made_tokens, now_ns);
    if (replica->counter_live && gauges_doubt_counter(&replica->gauges)) { /* The costs that it taught go with it. */
        replica->counter_live = false;
        replica->fit = (struct cost_fit){.extra_tokens = replica->fit.extra_tokens};
    }
    if (made_tokens > 1 && !replica->counter_live) { /* a single token times the prefill */
        learn_pace(replica, made_tokens, now_ns - job->sent_ns);
        struct stretch stretch = served_since(replica, &job->served_before);
        stretch.steps = made_tokens;
        cost_observe(&replica->fit, &stretch);
    }
    heap_remove(&replica->shortest, &job->shortest_node);
    heap_remove(&replica->longest, &job->longest_node);
    replica->in_flight -= job->spec.width;
    replica->most_tokens -= most_tokens(job);
    replica->offset_sum -= job->context_offset * job->spec.width;
    replica->load_tokens -= job->load_tokens;
    if (!replica->in_flight) {
        replica->steps = replica->offset_sum = replica->load_tokens = 0; /* This sheds rounding errors. */
        replica->steps_at_sample = NAN;
    }
}

void replica_share(struct replica *replica, struct job *job, uint32_t tokens)
{
    replica->shared_tokens += (double)tokens - job->shared_tokens;
    job->shared_tokens = tokens;
}

void replica_expect(struct replica *replica, struct job *job, double output_tokens)
{
    double load = (job->spec.prompt_tokens + output_tokens) * job->spec.width;
    replica->load_tokens += load - job->load_tokens;
    job->load_tokens = load;
}

/* How much of the context that we count is really there. We count too much of a job that the engine has made wait. */
static double context_share(const struct replica *replica, const struct replica_sample *sample)
{
    double counted = replica_stored(replica, replica->advanced_ns);
    double stored = sample->kv_usage * (double)replica->spec.kv_tokens;
    if (stored > 0 && stored < counted)
        return stored / counted;
    return sample->waiting > 0 && !(stored > 0) ? sample->running / (sample->running + sample->waiting) : 1;
}

/* A job sent since the last sample has seen only part of the steps, and so takes only part of the correction. */
static void correct_steps(struct replica *replica, double measured_steps)
{
    double estimated_steps = replica->steps - replica->steps_at_sample;
    replica->steps = replica->steps_at_sample + measured_steps;
    VEC(struct job *) newcomers = {0};
    for (size_t i = 0; estimated_steps > 0 && i < replica->shortest.count; i++)
        if (replica_job(replica, i)->sent_ns > replica->sampled_ns)
            VEC_ADD(&newcomers, replica_job(replica, i));
    for (size_t i = 0; i < newcomers.count; i++) {
        struct job *job = newcomers.items[i];
        double missed =
            (double)job->spec.prompt_tokens + job->held_tokens - job->context_offset - replica->steps_at_sample;
        double change = missed * (1 - measured_steps / estimated_steps);
        job->context_offset += change;
        replica->offset_sum += change * job->spec.width;
        heap_update(&replica->shortest, &job->shortest_node);
        heap_update(&replica->longest, &job->longest_node);
    }
    VEC_FREE(&newcomers);
}

/* Until the engine has taken in what we sent, its batch is not the one that we count, and tells nothing of costs. */
static bool has_taken_in(const struct replica_sample *sample, double sent)
{
    return sample->running + fmax(sample->waiting, 0) >= TAKEN_IN_SHARE * sent;
}

/* Steps are the tokens made over the mean batch, whose course we know better than two samples do. */
static void count_steps(struct replica *replica, const struct replica_sample *sample)
{
    const struct replica_sample *last = &replica->sample;
    struct stretch stretch = served_since(replica, &replica->served_at_sample);
    double sent = replica->in_flight_at_sample + replica->in_flight, running = last->running + sample->running;
    double share = sent > 0 && running > 0 ? running / sent : 1;
    stretch.steps =
        (sample->generated_total - last->generated_total) * stretch.seconds / stretch.sequence_seconds / share;
    if (!(running >= 0 && share < MOST_FOREIGN && stretch.steps >= 0 &&
          stretch.steps <= MOST_STEPS_PER_SECOND * stretch.seconds))
        return;
    replica->counter_live |= stretch.steps > 0 && replica->quiet_samples > 1;
    if (!replica->counter_live)
        return;
    if (!isnan(replica->steps_at_sample))
        correct_steps(replica, stretch.steps * fmin(share, 1)); /* jobs that the engine has yet to run made none */
    stretch.sequence_seconds *= share;
    stretch.context_seconds *= context_share(replica, sample);
    if (has_taken_in(last, replica->in_flight_at_sample) && has_taken_in(sample, replica->in_flight))
        cost_observe(&replica->fit, &stretch);
}

/* These are the steps since the last sample by the engine's gauges alone, or 0 where those make no sense. */
static double gauged_steps(const struct replica *replica, const struct replica_sample *sample, uint64_t now_ns)
{
    const struct replica_sample *last = &replica->sample;
    double steps = (sample->generated_total - last->generated_total) * 2 / (last->running + sample->running);
    return steps > 0 && steps <= MOST_STEPS_PER_SECOND * ns_to_seconds(now_ns - replica->sampled_ns) ? steps : 0;
}

/* Without a live token counter, the pace would not show a change in acceptance until a call had ended. */
static void follow_speculation(struct replica *replica, const struct replica_sample *sample)
{
    struct acceptance before = replica->speculation.recent;
    speculation_take_sample(&replica->speculation, &replica->sample, sample);
    double tokens = tokens_per_step(replica->speculation.recent);
    if (!replica->counter_live && before.steps > 0)
        replica->steps_per_second *= tokens / tokens_per_step(before);
    cost_set_tokens_per_step(&replica->fit, tokens);
}

void replica_take_sample(struct replica *replica, const struct replica_sample *sample, uint64_t now_ns)
{
    advance(replica, now_ns);
    follow_speculation(replica, sample);
    double steps = gauged_steps(replica, sample, now_ns);
    if (!gauges_doubt_counter(&replica->gauges)) {
        if (replica->sample.running > 0 && sample->running > 0)
            learn_pace(replica, steps, now_ns - replica->sampled_ns);
        count_steps(replica, sample);
    }
    gauges_take_sample(replica, sample, steps, now_ns);
    replica->quiet_samples++;
    replica->served_at_sample = replica->served;
    replica->in_flight_at_sample = replica->in_flight;
    replica->steps_at_sample = replica->steps;
    if (!isnan(sample->generated_total))
        replica->generated_tokens = sample->generated_total;
    replica->sample = *sample;
    replica->sampled_ns = now_ns;
}

double replica_stored(const struct replica *replica, uint64_t now_ns)
{
    double context = context_sum(replica, now_ns);
    return MIN(context, replica->most_tokens) - replica->shared_tokens;
}

double replica_capacity(const struct replica *replica)
{
    if (replica->gauges.capacity > 0)
        return replica->gauges.capacity;
    return replica->spec.kv_tokens ? (double)replica->spec.kv_tokens : INFINITY;
}

struct batch replica_batch(const struct replica *replica, uint64_t now_ns)
{
    double steps = replica->steps + replica_steps_unseen(replica, now_ns);
    struct batch batch = {.running = replica->in_flight};
    if (replica->in_flight) {
        batch.context_sum = context_sum(replica, now_ns);
        batch.context_min =
            CONTAINER_OF(heap_top(&replica->shortest), struct job, shortest_node)->context_offset + steps;
        batch.context_max = CONTAINER_OF(heap_top(&replica->longest), struct job, longest_node)->context_offset + steps;
    }
    return batch;
}

double replica_generated_total(const struct replica *replica, uint64_t now_ns)
{
    return replica->generated_tokens +
           replica_steps_unseen(replica, now_ns) * MIN(replica->in_flight, replica->spec.slots);
}

enum wariness job_wariness(const struct job *job, const struct replica *replica)
{
    for (uint32_t i = 0; i < MIN(job->failures, FAILURES_KEPT); i++)
        if (job->failed_on[i] == replica && job->failed_ns >= replica->spec.cleared_ns)
            return WARY_OF_FAILED;
    return job->failures && replica->spec.doubted ? WARY_OF_DOUBTED : WARY_NOT;
}

double job_progress(const struct job *job, uint64_t now_ns)
{
    double context = job->context_offset + job->replica->steps + replica_steps_unseen(job->replica, now_ns);
    return fmin(fmax(context - job->spec.prompt_tokens, 0), job->spec.max_tokens);
}
