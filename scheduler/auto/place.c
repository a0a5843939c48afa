/* Where a job fits, and what it is worth there. */
#include "scheduler/sched.h"

#include <math.h>

#define WORK_WEIGHT 0.9      /* of work done, against the urgency of stragglers */
#define HEADROOM_STEPS 160.0 /* that the batch can run after an admission, if no job ends */
#define NEGLECT 32           /* admissions to each replica of the fleet, on average, and none to this one */
#define PREFIX_WORTH 0.1     /* of a job's work: a prefix that saves less is not worth keeping to */
#define STAND_INS 64         /* jobs looked at, from the front of the queue's heap */
#define STAND_IN_RANK 0.85   /* of the head's: a long job had better join its siblings than wait for them to end */

/* What each sibling on the replica counts against it. */
#define SIBLING_RISK 0.013         /* of the job's own work */
#define SIBLING_RISK_FOR_GOOD 0.02 /* of its time alone, should it prove long */

#define PREFILL_WEIGHT_FOR_GOOD 16 /* later placements even out a load, but do not win back a prefill */

/* A replica's own cost is half believed when it differs by this share, on the evidence of many more pools than this. */
#define TELLING_DIFFERENCE 0.1
#define TELLING_POOLS 4

/* Small differences between replicas are mostly noise of the fit, and acting on them would unbalance an even fleet. */
static struct step_cost believed_cost(const struct replica *replica, const struct step_cost *mean)
{
    const struct step_cost *own = &replica->fit.cost;
    if (own->step <= 0)
        return *mean;
    double sequences = replica->fit.usual_sequences, context = replica->fit.usual_context;
    double difference =
        log(step_seconds(own, sequences, context) / step_seconds(mean, sequences, context)) / TELLING_DIFFERENCE;
    double power = difference * difference * difference * difference;
    double belief = power / (1 + TELLING_POOLS / replica->fit.pools + power);
    struct step_cost cost = {0};
    step_cost_add(&cost, own, belief);
    step_cost_add(&cost, mean, 1 - belief);
    return cost;
}

void plan_survey(struct sched *s)
{
    struct step_cost sum = {0};
    double known = 0, open = 0, slots = 0, kv_tokens = 0;
    for (size_t i = 0; i < s->replica_count; i++) {
        const struct replica *replica = s->replicas[i];
        bool counts = replica->spec.availability != REPLICA_DOWN && replica->fit.cost.step > 0;
        open += replica->spec.availability == REPLICA_OPEN;
        known += counts;
        if (replica->spec.availability != REPLICA_DOWN) {
            slots += sched_cap(s, replica);
            kv_tokens += replica->spec.kv_tokens ? (double)replica->spec.kv_tokens : INFINITY;
        }
        step_cost_add(&sum, &replica->fit.cost, counts);
    }
    s->plan.replicas = fmax(open, 1);
    if (slots > 0)
        s->plan.slot_tokens =
            kv_tokens / (s->options.max_inflight_total ? fmin(slots, s->options.max_inflight_total) : slots);
    if (known > 0) {
        s->plan.cost = (struct step_cost){0};
        step_cost_add(&s->plan.cost, &sum, 1 / known);
    }
    for (size_t i = 0; i < s->replica_count; i++)
        s->replicas[i]->plan.cost = believed_cost(s->replicas[i], &s->plan.cost);
}

double plan_room(const struct replica *replica, uint64_t now_ns)
{
    return replica_capacity(replica) - replica_stored(replica, now_ns) - replica->plan.moving_tokens;
}

bool plan_fits(const struct replica *replica, const struct job *job, double shared_tokens, uint64_t now_ns)
{
    if (!replica->plan.sum.jobs)
        return true;
    double growth = replica->plan.sum.growth_tokens + job->plan.expected_load.growth_tokens;
    return job->plan.context_tokens - shared_tokens + MAX(growth, HEADROOM_STEPS * replica->in_flight) <=
           plan_room(replica, now_ns);
}

struct prices plan_prices(const struct plan *plan)
{
    const struct step_cost *cost = &plan->cost;
    const struct expected_load *sum = &plan->sum;
    double per_second = WORK_WEIGHT / (cost->step * plan->replicas);
    double span = plan_span(plan);
    return (struct prices){
        .per_urgency = sum->urgency > 0 ? 1 / sum->urgency : 0,
        .per_sequence = per_second * cost->sequence,
        .per_context_token = per_second * cost->context_token,
        .span_steps = span,
        .span_seconds =
            span * step_seconds(cost, sum->sequences / plan->replicas, sum->context_tokens / plan->replicas),
    };
}

static double weight_of(const struct prices *prices, const struct expected_load *expected_load)
{
    return prices->per_urgency * expected_load->urgency + prices->per_sequence * expected_load->sequences +
           prices->per_context_token * expected_load->context_tokens;
}

double plan_gain(const struct prices *prices, const struct replica *replica, const struct job *job,
                 double missing_tokens)
{
    const struct step_cost *cost = &replica->plan.cost;
    const struct expected_load *own = &job->plan.expected_load, *sum = &replica->plan.sum;
    double own_weight = weight_of(prices, own), weight = weight_of(prices, sum);
    double own_seconds = cost->sequence * own->sequences + cost->context_token * own->context_tokens;
    double seconds = step_seconds(cost, sum->sequences, sum->context_tokens);
    if (job->plan.counted_on == replica) {
        weight -= own_weight;
        seconds -= own_seconds;
    }
    double rate = (weight + own_weight) / (seconds + own_seconds);
    double stall = cost->prefill_token * missing_tokens;
    return (rate - weight / seconds) * prices->span_seconds - stall * rate;
}

uint32_t plan_shared_tokens(const struct job *job, const struct replica *replica)
{
    return replica->siblings ? MIN(job->group->prompt_tokens, job->spec.prompt_tokens) : 0;
}

static double missing_tokens(const struct job *job, const struct replica *replica)
{
    uint32_t cached = MAX(plan_shared_tokens(job, replica), replica == job->plan.home ? job->plan.home_tokens : 0);
    return (double)job->spec.prompt_tokens + job->held_tokens - cached;
}

/* The work that the job is expected to make, in tokens of prefill that take as long. */
static double work_tokens(const struct plan *plan, const struct job *job)
{
    return job->plan.expected_load.remaining_area * plan->cost.context_token / plan->cost.prefill_token;
}

/* A replica that looked slow and so gets nothing would never show that it has recovered. */
static bool needs_trying(const struct sched *s, const struct replica *replica)
{
    return !replica->in_flight && s->admissions - replica->last_admission > NEGLECT * s->replica_count;
}

/* Siblings are alike in length, so a long group on one replica would set the length of the wave. */
static double sibling_area(const struct replica *replica, const struct job *job)
{
    const struct expected_load *expected_load = &job->plan.expected_load;
    return replica->siblings *
           (expected_load->remaining_area - job->plan.context_tokens * expected_load->remaining_tokens);
}

static double gain_for_now(const struct plan *plan, const struct prices *prices, const struct replica *replica,
                           const struct job *job)
{
    double missing = missing_tokens(job, replica);
    double risk = SIBLING_RISK * sibling_area(replica, job) * plan->cost.context_token / plan->cost.prefill_token;
    return plan_gain(prices, replica, job, job->held_tokens ? MOVE_MARGIN * missing : missing + risk);
}

static bool prefix_matters(const struct plan *plan, const struct job *job)
{
    return (job->plan.home ? job->plan.home_tokens : job->group->prompt_tokens) >=
           PREFIX_WORTH * work_tokens(plan, job);
}

/* A job that cannot be moved goes where it would end soonest, should it prove long. */
static double seconds_for_good(const struct plan *plan, const struct replica *replica, const struct job *job,
                               double long_tokens)
{
    const struct step_cost *cost = &replica->plan.cost;
    const struct expected_load *sum = &replica->plan.sum, *own = &job->plan.expected_load;
    double risk = prefix_matters(plan, job) ? 0 : SIBLING_RISK_FOR_GOOD * replica->siblings;
    return cost->step * long_tokens * (1 + risk) + cost->sequence * (sum->remaining_tokens + own->remaining_tokens) +
           cost->context_token * (sum->remaining_area + own->remaining_area) +
           PREFILL_WEIGHT_FOR_GOOD * cost->prefill_token * missing_tokens(job, replica);
}

static struct replica *best_replica(struct sched *s, uint64_t now_ns, const struct job *job, size_t count,
                                    bool *some_full)
{
    struct prices prices = plan_prices(&s->plan);
    struct replica *best = NULL;
    double best_gain = 0, long_tokens = urgent_tokens(job);
    for (size_t i = 0; i < count; i++) {
        struct replica *replica = s->ready[i];
        if (!job->held_tokens && !job->plan.home && needs_trying(s, replica))
            return replica;
        if (replica->in_flight && !plan_fits(replica, job, plan_shared_tokens(job, replica), now_ns)) {
            *some_full = true;
            continue;
        }
        double gain = job->spec.resumable ? gain_for_now(&s->plan, &prices, replica, job)
                                          : -seconds_for_good(&s->plan, replica, job, long_tokens);
        if (!best || gain > best_gain || (gain == best_gain && replica->last_admission < best->last_admission)) {
            best = replica;
            best_gain = gain;
        }
    }
    return best;
}

/* Where a job that has not begun has a prefix that is worth waiting for; or NULL. */
static const struct replica *home_of(const struct plan *plan, const struct job *job)
{
    const struct job *sibling = LIST_LAST_OF(&job->group->running, struct job, sibling_link);
    if (job->held_tokens || !prefix_matters(plan, job))
        return NULL;
    return job->plan.home ? job->plan.home : sibling ? sibling->replica : NULL;
}

/* From worst to best. */
enum match { MATCH_BAD, MATCH_FAIR, MATCH_HOME };

static enum match match_of(const struct plan *plan, const struct job *job, const struct replica *replica)
{
    const struct replica *home = home_of(plan, job);
    if (home)
        return home == replica ? MATCH_HOME : MATCH_BAD;
    return !job->spec.resumable && sibling_on(job, replica, false) ? MATCH_BAD : MATCH_FAIR;
}

/*
 * With a queue, room comes on one replica at a time. That is seldom the one with the head's prefix, and siblings, which
 * rank alike, would all go to it.
 */
static struct job *stand_in(struct sched *s, uint64_t now_ns, struct job *head, struct replica *replica)
{
    const struct heap *queue = &sched_lane_of(s, head)->queue.by_rank;
    struct job *best = head;
    enum match best_match = match_of(&s->plan, head, replica);
    if (best_match != MATCH_BAD)
        return head;
    double least_rank = home_of(&s->plan, head) ? 0 : STAND_IN_RANK * head->rank.tokens;
    for (size_t i = 0; i < MIN(queue->count, STAND_INS) && best_match != MATCH_HOME; i++) {
        struct job *job = CONTAINER_OF(queue->nodes[i], struct job, queue_node);
        if (job->group->wave != head->group->wave || job->plan.counted_on || job->spec.width > head->spec.width ||
            job->avoid == replica || job->rank.tokens < least_rank)
            continue;
        enum match match = match_of(&s->plan, job, replica);
        double shared = match == MATCH_HOME ? MIN(job->group->prompt_tokens, job->spec.prompt_tokens) : 0;
        if ((match > best_match ||
             (match == MATCH_FAIR && best_match == MATCH_FAIR && job->rank.tokens > best->rank.tokens)) &&
            plan_fits(replica, job, shared, now_ns)) {
            best = job;
            best_match = match;
        }
    }
    return best;
}

struct replica *plan_place(struct sched *s, uint64_t now_ns, struct job **job, size_t count, bool overdue)
{
    struct job *head = *job;
    struct replica *bound_for = head->plan.counted_on, *best = NULL;
    bool some_full = false;
    plan_forget_move(head);
    plan_count_on(head, NULL);
    plan_mend_sums(s);
    plan_appraise(s, now_ns, head);
    count_siblings(head, s->ready, count);
    for (size_t i = 0; bound_for && i < count; i++)
        if (s->ready[i] == bound_for && head->plan.context_tokens <= plan_room(bound_for, now_ns))
            best = bound_for;
    if (!best)
        best = best_replica(s, now_ns, head, count, &some_full);
    if (!best && bound_for)
        queue_rerank(&sched_lane_of(s, head)->queue, head, plan_rank(head));
    if (!best)
        return NULL;
    if (!overdue && !bound_for && (count < s->plan.replicas || some_full))
        *job = stand_in(s, now_ns, head, best);
    if (*job != head)
        count_siblings(*job, s->ready, count);
    (*job)->prefill_tokens = (uint32_t)fmin(missing_tokens(*job, best), UINT32_MAX);
    return best;
}
