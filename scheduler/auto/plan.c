/* Keeps each group's forecast and each job's stake up to date, and the sums of the stakes with them. */
#include "scheduler/sched.h"

#include <math.h>
#include <stdlib.h>

#define SPAN_SHARE 0.22 /* of the horizon */

/* How far ahead KV memory must suffice. An overshoot is put right by a cut, where the job allows one. */
#define LOOKAHEAD 0.08      /* of the mean remaining length */
#define LOOKAHEAD_UNCUT 0.5 /* of the job's own */

/* Where calls cannot be aborted, their ends are the only chances to move. Each is at least all of these long. */
#define CHUNK_TOKENS 512
#define CHUNK_OF_HORIZON 0.2
#define CHUNK_OF_PROGRESS 0.3

/* How a rank falls with the context that the job will have. A long one that cannot be moved must not start late. */
#define CONTEXT_POWER 0.8
#define CONTEXT_POWER_UNCUT 0.4
#define CONTEXT_GRAIN 512

/* The urgency of a job behind the oldest wave, which is the one that a trainer waits for. It counts as half as long. */
#define LATER_WAVE_SHARE (1.0 / (1 << URGENCY_POWER))

#define USUAL_LIMIT 32768        /* without a limit near the lengths, a high moment would weigh only the absurd */
#define SIBLINGS_PER_REVISION 16 /* a large group is revised after every so many endings, which keeps the cost flat */
#define SUM_PRECISION 1e-8       /* of its peak, below which a sum of urgencies is mostly rounding errors */

void plan_init(struct plan *plan)
{
    *plan = (struct plan){.cost = typical_proportions, .replicas = 1, .slot_tokens = INFINITY};
    population_init(&plan->population);
}

void plan_free(struct plan *plan)
{
    buf_free(&plan->batch);
}

static void expected_load_add(struct expected_load *into, const struct expected_load *from, double weight)
{
    into->jobs += weight * from->jobs;
    into->urgency += weight * from->urgency;
    into->urgent_tokens += weight * from->urgent_tokens;
    into->remaining_tokens += weight * from->remaining_tokens;
    into->remaining_area += weight * from->remaining_area;
    into->sequences += weight * from->sequences;
    into->context_tokens += weight * from->context_tokens;
    into->growth_tokens += weight * from->growth_tokens;
    if (into->jobs < 0.5)
        *into = (struct expected_load){0}; /* sheds rounding errors */
}

double plan_horizon(const struct plan *plan)
{
    return plan->sum.urgency > 0 ? fmax(plan->sum.urgent_tokens / plan->sum.urgency, 1) : 1;
}

double plan_span(const struct plan *plan)
{
    return SPAN_SHARE * plan_horizon(plan);
}

void plan_count_on(struct job *job, struct replica *replica)
{
    if (job->plan.counted_on)
        expected_load_add(&job->plan.counted_on->plan.sum, &job->plan.expected_load, -1);
    job->plan.counted_on = replica;
    if (replica)
        expected_load_add(&replica->plan.sum, &job->plan.expected_load, 1);
}

static void set_expected_load(struct plan *plan, struct job *job, struct expected_load expected_load)
{
    struct replica *replica = job->plan.counted_on;
    plan_count_on(job, NULL);
    expected_load_add(&plan->sum, &job->plan.expected_load, -1);
    job->plan.expected_load = expected_load;
    expected_load_add(&plan->sum, &expected_load, 1);
    plan->peak_urgency = fmax(plan->peak_urgency, plan->sum.urgency);
    plan_count_on(job, replica);
}

static void recount(struct plan *plan, const struct list *jobs)
{
    LIST_FOR_EACH (job, jobs, struct job, sibling_link) {
        expected_load_add(&plan->sum, &job->plan.expected_load, 1);
        if (job->plan.counted_on)
            expected_load_add(&job->plan.counted_on->plan.sum, &job->plan.expected_load, 1);
    }
}

void plan_mend_sums(struct sched *s)
{
    struct plan *plan = &s->plan;
    if (plan->sum.urgency >= SUM_PRECISION * plan->peak_urgency)
        return;
    plan->sum = (struct expected_load){0};
    for (size_t i = 0; i < s->replica_count; i++)
        s->replicas[i]->plan.sum = plan->sum;
    LIST_FOR_EACH (group, &plan->forecasts, struct group, forecast_link) {
        recount(plan, &group->waiting);
        recount(plan, &group->running);
    }
    plan->peak_urgency = plan->sum.urgency;
}

static double made_tokens(const struct job *job, uint64_t now_ns)
{
    return job->state == JOB_RUNNING ? fmax(job_progress(job, now_ns), job->held_tokens) : job->held_tokens;
}

static struct outlook outlook_of(const struct plan *plan, const struct job *job, double made, double span)
{
    if (job->spec.exact_tokens)
        return outlook_certain(MIN(job->spec.exact_tokens, job->spec.max_tokens) - made, span);
    double plausible = fmax(USUAL_LIMIT, fmax(plan->longest_tokens, 1.5 * made));
    return forecast_outlook(job->group->forecast, made, fmin(job->spec.max_tokens, plausible), span);
}

static double chance_of_lasting(const struct job *job, double made, double more)
{
    if (made + more >= job->spec.max_tokens)
        return 0;
    if (job->spec.exact_tokens)
        return made + more < job->spec.exact_tokens;
    return forecast_survival(job->group->forecast, made + more) / forecast_survival(job->group->forecast, made);
}

/* A rolling sync keeps waves on different replicas, and weighs them itself. */
static bool is_behind(const struct sched *s, const struct job *job)
{
    return !s->gate.rolling && &job->group->wave->link != s->waves.lists[WAVE_ACTIVE].first;
}

void plan_appraise(struct sched *s, uint64_t now_ns, struct job *job)
{
    struct plan *plan = &s->plan;
    double made = made_tokens(job, now_ns), context = job->spec.prompt_tokens + made, width = job->spec.width;
    double span = plan_span(plan), mean_remaining = plan->sum.remaining_tokens / fmax(plan->sum.jobs, 1);
    struct outlook outlook = outlook_of(plan, job, made, span);
    double ahead = job->spec.resumable ? LOOKAHEAD * mean_remaining : LOOKAHEAD_UNCUT * outlook.remaining;
    job->plan.context_tokens = width * context;
    job->plan.slot_tokens = plan->slot_tokens;
    double stored = context - job->shared_tokens;
    double weight = is_behind(s, job) ? LATER_WAVE_SHARE * width : width;
    set_expected_load(plan, job,
                      (struct expected_load){
                          .jobs = 1,
                          .urgency = weight * outlook.moment,
                          .urgent_tokens = weight * outlook.next_moment,
                          .remaining_tokens = outlook.remaining,
                          .remaining_area = width * (context * outlook.remaining + outlook.squares / 2),
                          .sequences = width * outlook.steps / span,
                          .context_tokens = width * (context * outlook.steps + outlook.step_squares / 2) / span,
                          .growth_tokens = width * (chance_of_lasting(job, made, ahead) * (stored + ahead) - stored),
                      });
}

static void sight(struct job *job, double tokens, bool finished)
{
    if (job->sibling_index >= SIGHTED_SIBLINGS || job_is_scoring(job))
        return;
    job->group->sightings.tokens[job->sibling_index] = (uint32_t)fmin(tokens, UINT32_MAX);
    job->group->sightings.finished |= (uint32_t)(finished && tokens >= 1) << job->sibling_index;
}

static bool are_alike(const struct job *a, const struct job *b)
{
    return a->held_tokens == b->held_tokens && a->spec.prompt_tokens == b->spec.prompt_tokens &&
           a->spec.max_tokens == b->spec.max_tokens && a->spec.exact_tokens == b->spec.exact_tokens &&
           a->spec.width == b->spec.width;
}

void plan_revise(struct sched *s, uint64_t now_ns, struct group *group)
{
    LIST_FOR_EACH (job, &group->running, struct job, sibling_link)
        sight(job, made_tokens(job, now_ns), false);
    forecast_update(group->forecast, &s->plan.population, &group->evidence, &group->sightings);
    list_remove(&s->plan.forecasts, &group->forecast_link);
    list_append(&s->plan.forecasts, &group->forecast_link);
    group->unrevised_endings = 0;
    const struct job *last = NULL;
    LIST_FOR_EACH (job, &group->waiting, struct job, sibling_link) {
        if (job->state != JOB_QUEUED)
            continue;
        if (last && are_alike(last, job))
            set_expected_load(&s->plan, job, last->plan.expected_load);
        else
            plan_appraise(s, now_ns, job);
        last = job;
        queue_rerank(&sched_lane_of(s, job)->queue, job, plan_rank(job));
    }
}

double urgent_tokens(const struct job *job)
{
    return pow(job->plan.expected_load.urgency / job->spec.width, 1.0 / URGENCY_POWER);
}

/*
 * A job with little context tells us its length, and gets its risk out of the way, for little memory. But it takes a
 * slot however small it is, so where slots are scarcer than memory the longest go first.
 */
struct priority plan_rank(const struct job *job)
{
    double context =
        job->plan.expected_load.remaining_area / job->plan.expected_load.remaining_tokens / job->spec.width;
    /* Coarse, or arrivals would be dealt out in order of prompt length, the longest to the same replicas each time. */
    context = round(context - fmod(job->plan.context_tokens / job->spec.width, CONTEXT_GRAIN)) + CONTEXT_GRAIN / 2.0;
    double slots = fmax(1, context / job->plan.slot_tokens);
    double tokens = urgent_tokens(job) / pow(slots, job->spec.resumable ? CONTEXT_POWER : CONTEXT_POWER_UNCUT);
    if (job->plan.counted_on && job->state != JOB_RUNNING)
        return (struct priority){0, tokens, 0, "moving"};
    return (struct priority){1, tokens, 0, "most urgent for its memory"};
}

void plan_job_arrived(struct job *job, struct str prompt)
{
    const struct holder *holder = job->later_turn ? conversations_holder(&job->group->wave->holders, prompt) : NULL;
    if (holder) {
        job->plan.home = holder->replica;
        job->plan.home_tokens = MIN(holder->tokens, job->spec.prompt_tokens);
    }
}

void plan_job_queued(struct sched *s, uint64_t now_ns, struct job *job)
{
    struct group *group = job->group;
    if (!group->forecast) {
        group->forecast = mem_zalloc(sizeof *group->forecast);
        list_append(&s->plan.forecasts, &group->forecast_link);
        forecast_update(group->forecast, &s->plan.population, &group->evidence, &group->sightings);
    }
    if (job->replica) { /* it has run before */
        job->plan.home = job->avoid ? NULL : job->replica;
        job->plan.home_tokens = (uint32_t)MIN((uint64_t)job->spec.prompt_tokens + job->held_tokens, UINT32_MAX);
        sight(job, job->held_tokens, false);
    }
    plan_appraise(s, now_ns, job);
}

uint32_t plan_call_began(struct sched *s, uint64_t now_ns, struct job *job)
{
    replica_share(job->replica, job, plan_shared_tokens(job, job->replica));
    plan_count_on(job, job->replica);
    plan_book_review(&s->plan, now_ns, job->replica, plan_can_abort(job));
    for (size_t i = 0; !job->held_tokens && !job_is_scoring(job) && i < CALIBRATION_POINTS; i++)
        job->quantile_tokens[i] = (float)forecast_quantile(job->group->forecast, calibration_shares[i]);
    bool no_choice = s->replica_count == 1 && !s->queued;
    if (!job->spec.resumable || plan_can_abort(job) || no_choice)
        return 0;
    double chunk =
        fmax(CHUNK_TOKENS, fmax(CHUNK_OF_HORIZON * plan_horizon(&s->plan), CHUNK_OF_PROGRESS * job->held_tokens));
    return job->held_tokens + 1.5 * chunk < job->spec.max_tokens ? (uint32_t)chunk : 0;
}

void plan_forget_move(struct job *job)
{
    if (job->plan.counted_on)
        job->plan.counted_on->plan.moving_tokens -= job->plan.moving_tokens;
    if (job->plan.cut == CUT_WANTED || job->plan.cut == CUT_ASKED)
        job->replica->plan.moving_tokens += job->plan.moving_tokens;
    job->plan.moving_tokens = 0;
}

struct job *sibling_on(const struct job *job, const struct replica *replica, bool sharing)
{
    const struct link *link = job->group->running.last;
    for (int seen = 0; link && seen < SIBLINGS_COUNTED; seen++, link = link->prev) {
        struct job *sibling = CONTAINER_OF(link, struct job, sibling_link);
        if (sibling->replica == replica && (sibling->shared_tokens || !sharing))
            return sibling;
    }
    return NULL;
}

void plan_call_ended(struct plan *plan, struct job *job)
{
    struct job *heir = job->shared_tokens ? NULL : sibling_on(job, job->replica, true);
    if (heir) /* it is now the one that stores the prompt */
        replica_share(job->replica, heir, 0);
    if (job->plan.cut == CUT_WANTED)
        list_remove(&plan->cuts, &job->plan.cut_link);
    if (job->plan.cut == CUT_WANTED || job->plan.cut == CUT_ASKED)
        job->replica->plan.moving_tokens += job->plan.moving_tokens;
    else
        plan_count_on(job, NULL);
    job->plan.cut = CUT_NONE;
}

void plan_job_ended(struct sched *s, uint64_t now_ns, struct job *job, const struct job_result *result)
{
    struct plan *plan = &s->plan;
    struct group *group = job->group;
    plan_forget_move(job);
    plan_count_on(job, NULL);
    expected_load_add(&plan->sum, &job->plan.expected_load, -1);
    if (!group->forecast) /* none of its jobs was ever queued */
        return;
    double tokens = result->ending == JOB_FAILED ? 0 : (double)result->output_tokens / job->spec.width;
    sight(job, tokens, result->ending == JOB_FINISHED);
    plan->longest_tokens = fmax(plan->longest_tokens, tokens);
    if (job->replica && result->ending <= JOB_TRUNCATED)
        conversations_hold(&group->wave->holders, job, (uint32_t)fmin(job->spec.prompt_tokens + tokens, UINT32_MAX));

    size_t left = group->waiting.count + group->running.count;
    if (!left) {
        forecast_retire(group->forecast, &plan->population, &group->evidence, &group->sightings);
        list_remove(&plan->forecasts, &group->forecast_link);
        free(group->forecast);
        group->forecast = NULL;
    } else if ((size_t)++group->unrevised_endings * SIBLINGS_PER_REVISION >= left) {
        plan_revise(s, now_ns, group);
    }
}
