/* Looks over one replica's batch every so many steps, and picks the jobs that should leave it. */
#include "scheduler/sched.h"

#include <math.h>
#include <stdlib.h>

#define REVIEWS_PER_HORIZON 32
#define LEAST_REVIEW_STEPS 24
#define GROUPS_PER_REVIEW 256
#define DESTINATIONS 16 /* that are weighed for one move; in a larger fleet they take turns */

/* KV memory for so many steps of the batch: below the first, jobs are parked until there is the second. */
#define SHORTAGE_STEPS (2.0 * LEAST_REVIEW_STEPS)
#define RELIEF_STEPS (2.5 * LEAST_REVIEW_STEPS)

#define CALL_TOKENS 700   /* a move is charged as much prefill on top of its own, for the abort and the new call */
#define SETTLE_TOKENS 256 /* that a call makes before it can be moved */
#define MOST_CUTS 16      /* of one job */
#define LOST_STEPS 1024   /* after which an abort is taken to be lost */

struct member {
    struct job *job;
    double tokens; /* of its rank */
};

static bool can_cut(const struct job *job)
{
    return plan_can_abort(job) && job->plan.cut == CUT_NONE && job->plan.cuts < MOST_CUTS;
}

/* Older waves go first, so behind one a move would become a wait. */
static bool can_move(const struct sched *s, const struct job *job, uint64_t now_ns)
{
    bool overdue;
    const struct job *head = queue_head(&s->lanes[sched_lane_index(s, job)].queue, &overdue);
    return job_progress(job, now_ns) - job->held_tokens >= SETTLE_TOKENS &&
           (!head || head->group->wave->serial >= job->group->wave->serial);
}

void plan_cut(struct plan *plan, struct job *job, struct replica *bound_for, const char *reason)
{
    job->plan.cut = CUT_WANTED;
    job->plan.cut_reason = reason;
    job->plan.cut_at_step = job->replica->steps;
    job->plan.cuts++;
    job->plan.moving_tokens = job->plan.context_tokens - job->shared_tokens;
    job->replica->plan.moving_tokens -= job->plan.moving_tokens;
    if (bound_for)
        bound_for->plan.moving_tokens += job->plan.moving_tokens;
    plan_count_on(job, bound_for);
    list_append(&plan->cuts, &job->plan.cut_link);
}

/* The reverse of the queue's order, in which older waves go first. */
static int least_urgent_first(const void *left, const void *right)
{
    const struct member *a = left, *b = right;
    if (a->job->group->wave != b->job->group->wave)
        return a->job->group->wave->serial > b->job->group->wave->serial ? -1 : 1;
    if (a->tokens != b->tokens)
        return a->tokens < b->tokens ? -1 : 1;
    return a->job->serial > b->job->serial ? -1 : 1;
}

/* Appraises the batch afresh, and lists the jobs that can be cut. */
static size_t list_batch(struct sched *s, uint64_t now_ns, struct replica *replica)
{
    struct buf *batch = &s->plan.batch;
    batch->len = 0;
    for (size_t i = 0; i < replica->shortest.count; i++) {
        struct job *job = CONTAINER_OF(replica->shortest.nodes[i], struct job, shortest_node);
        if (job->plan.cut == CUT_ASKED && replica->steps > job->plan.cut_at_step + LOST_STEPS) {
            plan_forget_move(job);
            plan_count_on(job, replica);
            job->plan.cut = CUT_LOST;
        }
        plan_appraise(s, now_ns, job);
        if (can_cut(job))
            buf_add(batch, &(struct member){job, plan_rank(job).tokens}, sizeof(struct member));
    }
    size_t count = batch->len / sizeof(struct member);
    if (count)
        qsort(batch->ptr, count, sizeof(struct member), least_urgent_first);
    return count;
}

static bool has_slot(const struct sched *s, const struct replica *replica, const struct job *job)
{
    double bound_here = fmax(replica->plan.sum.jobs - (double)replica->shortest.count, 0);
    return replica->spec.availability == REPLICA_OPEN && replica->lanes >> sched_lane_index(s, job) & 1 &&
           replica->in_flight + bound_here + job->spec.width <= sched_cap(s, replica);
}

static void consider_move(struct sched *s, uint64_t now_ns, const struct prices *prices, struct job *job)
{
    struct replica *best = NULL;
    double missing = MOVE_MARGIN * (job->plan.context_tokens + CALL_TOKENS);
    double best_gain = plan_gain(prices, job->replica, job, 0);
    for (size_t i = 0; i < MIN(s->replica_count, DESTINATIONS); i++) {
        if (++s->plan.last_destination >= s->replica_count)
            s->plan.last_destination = 0;
        struct replica *other = s->replicas[s->plan.last_destination];
        if (other == job->replica || !has_slot(s, other, job))
            continue;
        double gain = plan_gain(prices, other, job, missing);
        if (gain > best_gain && plan_fits(other, job, 0, now_ns)) {
            best = other;
            best_gain = gain;
        }
    }
    if (best)
        plan_cut(&s->plan, job, best, "another replica suits it better");
}

static bool lacks_room(const struct replica *replica, uint64_t now_ns, double steps)
{
    return plan_room(replica, now_ns) <= steps * replica->in_flight;
}

/* The engine would preempt its newest request, which may well be the most urgent. */
static void relieve(struct plan *plan, uint64_t now_ns, struct replica *replica, const struct member *batch,
                    size_t count)
{
    for (size_t i = 0; i < count && replica->plan.sum.jobs > 1 && lacks_room(replica, now_ns, RELIEF_STEPS); i++)
        if (can_cut(batch[i].job))
            plan_cut(plan, batch[i].job, NULL, "KV memory is about to run out");
}

/* Each replica revises its share of the groups, so that all are revised about once between two of its reviews. */
static void revise_groups(struct sched *s, uint64_t now_ns, const struct replica *replica)
{
    const struct list *groups = &s->plan.forecasts;
    double share = (double)replica->shortest.count / s->running;
    for (size_t left = (size_t)fmin(ceil(share * (double)groups->count), GROUPS_PER_REVIEW); left; left--)
        plan_revise(s, now_ns, LIST_FIRST_OF(groups, struct group, forecast_link));
}

static uint64_t after_steps(const struct replica *replica, uint64_t now_ns, double steps)
{
    return now_ns + 1 + (uint64_t)fmin(fmax(steps, LEAST_REVIEW_STEPS) / replica->steps_per_second * SECOND, 0x1p60);
}

/* One that comes early, for the sake of memory, looks at nothing else. */
static void review(struct sched *s, uint64_t now_ns, struct replica *replica)
{
    struct plan *plan = &s->plan;
    if (replica_steps_unseen(replica, now_ns) > plan_horizon(plan))
        return; /* our picture of it is stale; the next news books a review */
    bool thorough = now_ns >= replica->plan.thorough_ns;
    if (thorough) {
        plan_survey(s);
        revise_groups(s, now_ns, replica);
    } else if (!lacks_room(replica, now_ns, SHORTAGE_STEPS)) {
        plan_book_review(plan, now_ns, replica, true);
        return;
    }
    size_t count = list_batch(s, now_ns, replica);
    const struct member *batch = (const struct member *)plan->batch.ptr;
    if (replica->spec.availability == REPLICA_OPEN && replica->fit.cost.step > 0 && s->gate.earlier != EARLIER_FREEZE) {
        plan_mend_sums(s);
        struct prices prices = plan_prices(plan);
        for (size_t i = 0; thorough && i < count; i++)
            if (can_move(s, batch[i].job, now_ns))
                consider_move(s, now_ns, &prices, batch[i].job);
        if (lacks_room(replica, now_ns, SHORTAGE_STEPS))
            relieve(plan, now_ns, replica, batch, count);
    }
    if (thorough)
        replica->plan.thorough_ns = 0;
    plan_book_review(plan, now_ns, replica, count > 0);
}

void plan_book_review(struct plan *plan, uint64_t now_ns, struct replica *replica, bool can_relieve)
{
    if (replica->steps_per_second <= 0 || !replica->in_flight)
        return;
    keep_earlier(&replica->plan.thorough_ns, after_steps(replica, now_ns, plan_horizon(plan) / REVIEWS_PER_HORIZON));
    keep_earlier(&replica->plan.review_ns, replica->plan.thorough_ns);
    double steps_to_full = plan_room(replica, now_ns) / replica->in_flight;
    if (can_relieve)
        keep_earlier(&replica->plan.review_ns, after_steps(replica, now_ns, steps_to_full - LEAST_REVIEW_STEPS));
    keep_earlier(&plan->review_ns, replica->plan.review_ns);
}

/* One at a time, so that a large fleet's reviews are spread over many calls. */
static void review_one(struct sched *s, uint64_t now_ns)
{
    struct replica *due = NULL;
    uint64_t next_ns = 0;
    for (size_t i = 0; i < s->replica_count; i++) {
        struct replica *replica = s->replicas[i];
        if (!replica->in_flight)
            replica->plan.review_ns = replica->plan.thorough_ns = 0;
        else if (replica->plan.review_ns == s->plan.review_ns && !due)
            due = replica;
        else
            keep_earlier(&next_ns, replica->plan.review_ns);
    }
    s->plan.review_ns = next_ns;
    if (due) {
        due->plan.review_ns = 0;
        review(s, now_ns, due);
    }
}

struct job *plan_next_cut(struct sched *s, uint64_t now_ns)
{
    if (!s->plan.cuts.count && s->plan.review_ns && s->plan.review_ns <= now_ns)
        review_one(s, now_ns);
    struct job *job = LIST_FIRST_OF(&s->plan.cuts, struct job, plan.cut_link);
    if (job) {
        list_remove(&s->plan.cuts, &job->plan.cut_link);
        job->plan.cut = CUT_ASKED;
    }
    return job;
}
