/* Prices a job on each replica by the weighted tokens that the fleet then makes, and picks the best. */
#include "scheduler/auto/place.h"

#include "scheduler/auto/admission.h"
#include "scheduler/auto/expected_load.h"

#include <math.h>

#define WORK_WEIGHT 1.15       /* what work done counts for, against the urgency of stragglers */
#define HEADROOM_STEPS 160.0   /* after an admission, memory must last the batch so long even if no job ends */
#define NEGLECT 32             /* an idle replica is tried once the others have had so many admissions each */
#define PREFIX_WORTH 0.1       /* a cached prefix matters if it saves this share of a job's work */
#define STAND_INS 64           /* so many jobs at the front of the queue's heap may go in place of its head */
#define STAND_IN_PRIORITY 0.85 /* a stand-in needs this share of the head's, or long jobs would wait for short ones */

/* What each sibling on the replica counts against it. */
#define SIBLING_RISK 0.013          /* a share of the job's own work */
#define SIBLING_RISK_UNMOVABLE 0.02 /* a share of the time that the job would take alone, if it proves long */

#define PREFILL_WEIGHT_UNMOVABLE 16 /* later placements even out a load, but do not win back a prefill */

/* These weigh waiting for a slot against taking one that is free. */
#define ROUNDS_WEIGHT                                                                                                 \
    0.2                   /* So much of the steps that limits on slots and memory add falls before a long job starts. \
                           */
#define WAITING_BIAS 0.95 /* Near ties go to waiting, which keeps the choice open until more is known. */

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
    double ratio = step_seconds(own, sequences, context) / step_seconds(mean, sequences, context);
    double difference = log(ratio) / TELLING_DIFFERENCE;
    double power = difference * difference * difference * difference;
    double belief = power / (1 + TELLING_POOLS / replica->fit.pools + power);
    struct step_cost cost = {0};
    /* Finished calls mostly span the same stretches, so they show a replica's speed but not the share of each term. */
    if (replica->counter_live)
        step_cost_add(&cost, own, belief);
    else
        step_cost_add(&cost, mean, belief * ratio);
    step_cost_add(&cost, mean, 1 - belief);
    return cost;
}

void auto_survey_fleet(struct sched *s)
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
    auto_of(s)->open_replicas = fmax(open, 1);
    if (slots > 0)
        auto_of(s)->slot_tokens =
            kv_tokens / (s->options.max_inflight_total ? fmin(slots, s->options.max_inflight_total) : slots);
    if (known > 0) {
        auto_of(s)->cost = (struct step_cost){0};
        step_cost_add(&auto_of(s)->cost, &sum, 1 / known);
    }
    for (size_t i = 0; i < s->replica_count; i++)
        auto_replica(s->replicas[i])->cost = believed_cost(s->replicas[i], &auto_of(s)->cost);
}

double auto_room(const struct replica *replica, uint64_t now_ns)
{
    return replica_capacity(replica) - replica_stored(replica, now_ns) - auto_replica(replica)->moving_tokens;
}

bool auto_fits(const struct replica *replica, const struct job *job, double shared_tokens, uint64_t now_ns)
{
    if (!auto_replica(replica)->sum.jobs)
        return true;
    double growth = auto_replica(replica)->sum.growth_tokens + auto_job(job)->expected_load.growth_tokens;
    return auto_job(job)->context_tokens - shared_tokens + MAX(growth, HEADROOM_STEPS * replica->in_flight) <=
           auto_room(replica, now_ns);
}

struct prices auto_prices(const struct auto_state *state)
{
    const struct step_cost *cost = &state->cost;
    const struct expected_load *sum = &state->sum;
    double per_second = WORK_WEIGHT / (cost->step * state->open_replicas);
    return (struct prices){
        .per_urgency = sum->urgency > 0 ? 1 / sum->urgency : 0,
        .per_sequence = per_second * cost->sequence,
        .per_context_token = per_second * cost->context_token,
        .span_seconds = auto_span(state) * step_seconds(cost, sum->sequences / state->open_replicas,
                                                        sum->context_tokens / state->open_replicas),
    };
}

static double weight_of(const struct prices *prices, const struct expected_load *expected_load)
{
    return prices->per_urgency * expected_load->urgency + prices->per_sequence * expected_load->sequences +
           prices->per_context_token * expected_load->context_tokens;
}

double auto_gain(const struct prices *prices, const struct replica *replica, const struct job *job,
                 double missing_tokens)
{
    const struct step_cost *cost = &auto_replica(replica)->cost;
    const struct expected_load *own = &auto_job(job)->expected_load, *sum = &auto_replica(replica)->sum;
    double own_weight = weight_of(prices, own), weight = weight_of(prices, sum);
    double own_seconds = cost->sequence * own->sequences + cost->context_token * own->context_tokens;
    double seconds = step_seconds(cost, sum->sequences, sum->context_tokens);
    if (auto_job(job)->counted_on == replica) {
        weight -= own_weight;
        seconds -= own_seconds;
    }
    double rate = (weight + own_weight) / (seconds + own_seconds);
    double stall = cost->prefill_token * missing_tokens;
    return (rate - weight / seconds) * prices->span_seconds - stall * rate;
}

struct job *auto_sibling_on(const struct job *job, const struct replica *replica, bool sharing)
{
    const struct link *link = job->group->running.last;
    for (int seen = 0; link && seen < SIBLINGS_COUNTED; seen++, link = link->prev) {
        struct job *sibling = CONTAINER_OF(link, struct job, sibling_link);
        if (sibling->replica == replica && (sibling->shared_tokens || !sharing))
            return sibling;
    }
    return NULL;
}

uint32_t auto_shared_tokens(const struct job *job, const struct replica *replica)
{
    return replica->siblings ? MIN(job->group->prompt_tokens, job->spec.prompt_tokens) : 0;
}

static double missing_tokens(const struct job *job, const struct replica *replica)
{
    uint32_t cached = MAX(auto_shared_tokens(job, replica), replica == job->home ? job->home_tokens : 0);
    return (double)job->spec.prompt_tokens + job->held_tokens - cached;
}

/* The work that the job is expected to make, in tokens of prefill that take as long. */
static double work_tokens(const struct auto_state *state, const struct job *job)
{
    return auto_job(job)->expected_load.remaining_area * state->cost.context_token / state->cost.prefill_token;
}

/* A replica that looked slow and so gets nothing would never show that it has recovered. */
static bool needs_trying(const struct sched *s, const struct replica *replica)
{
    return !replica->in_flight && s->admissions - replica->last_admission > NEGLECT * s->replica_count;
}

/* Siblings are alike in length, so a long group on one replica would set the length of the wave. */
static double sibling_area(const struct replica *replica, const struct job *job)
{
    const struct expected_load *expected_load = &auto_job(job)->expected_load;
    return replica->siblings *
           (expected_load->remaining_area - auto_job(job)->context_tokens * expected_load->remaining_tokens);
}

static double gain_movable(const struct auto_state *state, const struct prices *prices, const struct replica *replica,
                           const struct job *job)
{
    double missing = missing_tokens(job, replica);
    double risk = SIBLING_RISK * sibling_area(replica, job) * state->cost.context_token / state->cost.prefill_token;
    return auto_gain(prices, replica, job, job->held_tokens ? MOVE_MARGIN * missing : missing + risk);
}

static bool prefix_matters(const struct auto_state *state, const struct job *job)
{
    return (job->home ? job->home_tokens : job->group->prompt_tokens) >= PREFIX_WORTH * work_tokens(state, job);
}

/* A job that cannot be moved goes where it would end soonest, should it prove long. */
static double seconds_unmovable(const struct auto_state *state, const struct replica *replica, const struct job *job,
                                double long_tokens)
{
    const struct step_cost *cost = &auto_replica(replica)->cost;
    const struct expected_load *sum = &auto_replica(replica)->sum, *own = &auto_job(job)->expected_load;
    double risk = prefix_matters(state, job) ? 0 : SIBLING_RISK_UNMOVABLE * replica->siblings;
    return cost->step * long_tokens * (1 + risk) + cost->sequence * (sum->remaining_tokens + own->remaining_tokens) +
           cost->context_token * (sum->remaining_area + own->remaining_area + long_tokens * long_tokens / 2) +
           PREFILL_WEIGHT_UNMOVABLE * cost->prefill_token * missing_tokens(job, replica);
}

/* How long the replica would take over its own jobs and so much more, among which is one of `long_tokens`. */
static double seconds_to_clear(const struct sched *s, const struct replica *replica, const struct expected_load *more,
                               double share, double long_tokens)
{
    const struct auto_replica *own = auto_replica(replica);
    double tokens = own->sum.remaining_tokens + share * more->remaining_tokens;
    double area = own->sum.remaining_area + share * more->remaining_area;
    double rounds = tokens / sched_cap(s, replica) + area / replica_capacity(replica);
    return own->cost.step * (long_tokens + ROUNDS_WEIGHT * rounds) + own->cost.sequence * tokens +
           own->cost.context_token * area;
}

static bool lacks_only_a_slot(const struct sched *s, const struct replica *replica, const struct job *job)
{
    return replica->in_flight >= sched_cap(s, replica) && replica_is_open_to(replica, sched_lane_index(s, job)) &&
           !replica->spec.doubted && job_may_run_on(job, replica);
}

/*
 * A replica with few slots fills first, and need not be the slowest. A job that cannot be moved waits for such a one
 * if the full replicas would get through the whole queue before `open` got through what it has.
 */
static bool should_wait_for_a_slot(const struct sched *s, const struct job *job, const struct replica *open)
{
    if (job->spec.resumable || job->failures || !open->in_flight || open->spec.wants_trial)
        return false;
    struct expected_load queued = auto_of(s)->sum;
    double full = 0, seconds = 0, long_tokens = auto_urgent_tokens(job);
    for (size_t i = 0; i < s->replica_count; i++) {
        queued.remaining_tokens -= auto_replica(s->replicas[i])->sum.remaining_tokens;
        queued.remaining_area -= auto_replica(s->replicas[i])->sum.remaining_area;
        full += lacks_only_a_slot(s, s->replicas[i], job);
    }
    if (full <= 0)
        return false;
    for (size_t i = 0; i < s->replica_count; i++)
        if (lacks_only_a_slot(s, s->replicas[i], job))
            seconds += seconds_to_clear(s, s->replicas[i], &queued, 1 / full, long_tokens) / full;
    return WAITING_BIAS * seconds < seconds_to_clear(s, open, &auto_job(job)->expected_load, 1, long_tokens);
}

static struct replica *best_replica(const struct sched *s, const struct offer *offer, bool *some_full)
{
    const struct job *job = offer->job;
    struct prices prices = auto_prices(auto_of(s));
    struct replica *best = NULL;
    double best_gain = 0, long_tokens = auto_urgent_tokens(job);
    for (size_t i = 0; i < offer->count; i++) {
        struct replica *replica = offer->replicas[i];
        if (!job->held_tokens && !job->home && needs_trying(s, replica))
            return replica;
        if (replica->in_flight && !auto_fits(replica, job, auto_shared_tokens(job, replica), offer->now_ns)) {
            *some_full = true;
            continue;
        }
        double gain = job->spec.resumable ? gain_movable(auto_of(s), &prices, replica, job)
                                          : -seconds_unmovable(auto_of(s), replica, job, long_tokens);
        if (!best || gain > best_gain || (gain == best_gain && replica->last_admission < best->last_admission)) {
            best = replica;
            best_gain = gain;
        }
    }
    return best && !offer->overdue && should_wait_for_a_slot(s, job, best) ? NULL : best;
}

/* Where a job that has not begun has a prefix that is worth waiting for; or NULL. */
static const struct replica *home_of(const struct auto_state *state, const struct job *job)
{
    const struct job *sibling = LIST_LAST_OF(&job->group->running, struct job, sibling_link);
    if (job->held_tokens || !prefix_matters(state, job))
        return NULL;
    return job->home ? job->home : sibling ? sibling->replica : NULL;
}

/* From worst to best. */
enum match { MATCH_BAD, MATCH_FAIR, MATCH_HOME };

static enum match match_of(const struct auto_state *state, const struct job *job, const struct replica *replica)
{
    const struct replica *home = home_of(state, job);
    if (home)
        return home == replica ? MATCH_HOME : MATCH_BAD;
    return !job->spec.resumable && auto_sibling_on(job, replica, false) ? MATCH_BAD : MATCH_FAIR;
}

/*
 * With a queue, room comes on one replica at a time. That is seldom the one with the head's prefix, and siblings, which
 * are alike in priority, would all go to it.
 */
static struct job *stand_in(struct sched *s, uint64_t now_ns, struct job *head, struct replica *replica)
{
    const struct heap *queue = &sched_queue_of(s, head)->by_priority;
    struct job *best = head;
    enum match best_match = match_of(auto_of(s), head, replica);
    if (best_match != MATCH_BAD)
        return head;
    double least_priority = home_of(auto_of(s), head) ? 0 : STAND_IN_PRIORITY * head->priority.tokens;
    for (size_t i = 0; i < MIN(queue->count, STAND_INS) && best_match != MATCH_HOME; i++) {
        struct job *job = CONTAINER_OF(queue->nodes[i], struct job, queue_node);
        if (job->group->wave != head->group->wave || auto_job(job)->counted_on || job->spec.width > head->spec.width ||
            job->avoid == replica || !job_may_run_on(job, replica) || job->spec.precedence != head->spec.precedence ||
            job->priority.tier != head->priority.tier || job_wariness(job, replica) != WARY_NOT ||
            job->priority.tokens < least_priority)
            continue;
        enum match match = match_of(auto_of(s), job, replica);
        double shared = match == MATCH_HOME ? MIN(job->group->prompt_tokens, job->spec.prompt_tokens) : 0;
        if ((match > best_match ||
             (match == MATCH_FAIR && best_match == MATCH_FAIR && job->priority.tokens > best->priority.tokens)) &&
            auto_fits(replica, job, shared, now_ns)) {
            best = job;
            best_match = match;
        }
    }
    return best;
}

struct replica *auto_place(struct sched *s, struct offer *offer)
{
    struct job *head = offer->job;
    struct replica *bound_for = auto_job(head)->counted_on, *best = NULL;
    bool some_full = false;
    auto_forget_move(head);
    auto_count_on(head, NULL);
    auto_mend_sums(s);
    auto_appraise(s, offer->now_ns, head);
    count_siblings(offer);
    for (size_t i = 0; bound_for && i < offer->count; i++)
        if (offer->replicas[i] == bound_for && auto_job(head)->context_tokens <= auto_room(bound_for, offer->now_ns))
            best = bound_for;
    struct replica *for_episode = best ? NULL : auto_place_turn(s, offer);
    if (!best)
        best = for_episode ? for_episode : best_replica(s, offer, &some_full);
    if (!best && bound_for)
        sched_reprioritise(s, head);
    if (!best)
        return NULL;
    if (!offer->overdue && !bound_for && !for_episode && (offer->count < auto_of(s)->open_replicas || some_full))
        offer->job = stand_in(s, offer->now_ns, head, best);
    if (offer->job != head)
        count_siblings(offer);
    offer->job->prefill_tokens = (uint32_t)fmin(missing_tokens(offer->job, best), UINT32_MAX);
    return best;
}
