#include "scheduler/replica.h"

#include <math.h>

#define PACE_GAIN 0.25 /* how far one observation moves the estimated pace */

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
    replica->sample = (struct replica_sample){NAN, NAN, NAN, NAN, NAN};
}

void replica_free(struct replica *replica)
{
    heap_free(&replica->shortest);
    heap_free(&replica->longest);
}

static double steps_since_advance(const struct replica *replica, uint64_t now_ns)
{
    return replica->in_flight ? replica->steps_per_second * ns_to_seconds(now_ns - replica->advanced_ns) : 0;
}

static void advance(struct replica *replica, uint64_t now_ns)
{
    double steps = steps_since_advance(replica, now_ns);
    replica->steps += steps;
    replica->generated_tokens += steps * MIN(replica->in_flight, replica->spec.slots);
    replica->advanced_ns = now_ns;
}

static void learn_pace(struct replica *replica, double steps, uint64_t elapsed_ns)
{
    if (!(steps > 0) || !elapsed_ns)
        return;
    double pace = steps / ns_to_seconds(elapsed_ns);
    replica->steps_per_second += (replica->steps_per_second ? PACE_GAIN : 1) * (pace - replica->steps_per_second);
}

void replica_add_job(struct replica *replica, struct job *job, uint64_t now_ns)
{
    advance(replica, now_ns);
    job->replica = replica;
    job->sent_ns = now_ns;
    job->load_tokens = 0;
    job->context_offset = (double)job->spec.prompt_tokens + job->held_tokens - replica->steps;
    replica->in_flight += job->spec.width;
    replica->offset_sum += job->context_offset * job->spec.width;
    heap_push(&replica->shortest, &job->shortest_node);
    heap_push(&replica->longest, &job->longest_node);
}

void replica_remove_job(struct replica *replica, struct job *job, double made_tokens, uint64_t now_ns)
{
    advance(replica, now_ns);
    if (made_tokens > 1) /* a single token times the prefill */
        learn_pace(replica, made_tokens, now_ns - job->sent_ns);
    heap_remove(&replica->shortest, &job->shortest_node);
    heap_remove(&replica->longest, &job->longest_node);
    replica->in_flight -= job->spec.width;
    replica->offset_sum -= job->context_offset * job->spec.width;
    replica->load_tokens -= job->load_tokens;
    if (!replica->in_flight)
        replica->steps = replica->offset_sum = replica->load_tokens = 0; /* sheds rounding errors */
}

void replica_expect(struct replica *replica, struct job *job, double output_tokens)
{
    double load = (job->spec.prompt_tokens + output_tokens) * job->spec.width;
    replica->load_tokens += load - job->load_tokens;
    job->load_tokens = load;
}

void replica_take_sample(struct replica *replica, const struct replica_sample *sample, uint64_t now_ns)
{
    advance(replica, now_ns);
    const struct replica_sample *last = &replica->sample;
    if (last->running > 0 && sample->running > 0)
        learn_pace(replica, (sample->generated_total - last->generated_total) * 2 / (last->running + sample->running),
                   now_ns - replica->sampled_ns);
    if (!isnan(sample->generated_total))
        replica->generated_tokens = sample->generated_total;
    replica->sample = *sample;
    replica->sampled_ns = now_ns;
}

struct batch replica_batch(const struct replica *replica, uint64_t now_ns)
{
    double steps = replica->steps + steps_since_advance(replica, now_ns);
    struct batch batch = {.running = replica->in_flight};
    if (replica->in_flight) {
        batch.context_sum = replica->offset_sum + steps * replica->in_flight;
        batch.context_min =
            CONTAINER_OF(heap_top(&replica->shortest), struct job, shortest_node)->context_offset + steps;
        batch.context_max = CONTAINER_OF(heap_top(&replica->longest), struct job, longest_node)->context_offset + steps;
    }
    return batch;
}

double replica_generated_total(const struct replica *replica, uint64_t now_ns)
{
    return replica->generated_tokens +
           steps_since_advance(replica, now_ns) * MIN(replica->in_flight, replica->spec.slots);
}

double job_progress(const struct job *job, uint64_t now_ns)
{
    double context = job->context_offset + job->replica->steps + steps_since_advance(job->replica, now_ns);
    return fmin(fmax(context - job->spec.prompt_tokens, 0), job->spec.max_tokens);
}
