/* The hooks by which the core drives `auto`. */
#include "scheduler/auto/auto.h"

#include "scheduler/auto/admission.h"
#include "scheduler/auto/contexts.h"
#include "scheduler/auto/expected_load.h"
#include "scheduler/auto/place.h"

#include <math.h>

/* A job that cannot be aborted moves only between calls, so it is sent in chunks, no shorter than any of these. */
#define CHUNK_TOKENS 512
#define CHUNK_OF_HORIZON 0.2
#define CHUNK_OF_PROGRESS 0.3

static void start(struct sched *s)
{
    struct auto_state *state = s->policy_state = mem_zalloc(sizeof *state);
    *state = (struct auto_state){.cost = typical_proportions, .open_replicas = 1, .slot_tokens = INFINITY};
    population_init(&state->population);
}

static void stop(struct sched *s)
{
    LIST_FOR_EACH (group, &auto_of(s)->groups, struct auto_group, link)
        free(group->forecast);
    VEC_FREE(&auto_of(s)->candidates);
    free(s->policy_state);
}

/* The replica's pace, without which no review can be booked, may be known only now. */
static void replica_changed(struct sched *s, uint64_t now_ns, struct replica *replica)
{
    if (!auto_replica(replica)->review_ns)
        auto_book_review(s, now_ns, replica, true);
}

static uint32_t call_began(struct sched *s, uint64_t now_ns, struct job *job)
{
    replica_share(job->replica, job, auto_shared_tokens(job, job->replica));
    if (job->episode) {
        contexts_set_parked(job->episode, false);
        contexts_remove(job->episode);
    }
    contexts_settle(s, job->replica, now_ns);
    auto_count_on(job, job->replica);
    auto_book_review(s, now_ns, job->replica, job_can_abort(job));
    for (size_t i = 0; !job->held_tokens && !job_is_scoring(job) && i < CALIBRATION_POINTS; i++)
        job->quantile_tokens[i] = (float)forecast_quantile(auto_group(job->group)->forecast, calibration_shares[i]);
    bool no_choice = s->replica_count == 1 && !s->queued;
    if (!job->spec.resumable || job_can_abort(job) || no_choice)
        return 0;
    double chunk =
        fmax(CHUNK_TOKENS, fmax(CHUNK_OF_HORIZON * auto_horizon(auto_of(s)), CHUNK_OF_PROGRESS * job->held_tokens));
    return job->held_tokens + 1.5 * chunk < job->spec.max_tokens ? (uint32_t)chunk : 0;
}

static void cut_wanted(struct job *job)
{
    struct auto_job *own = auto_job(job);
    own->cut_at_step = job->replica->steps;
    own->cuts++;
    own->moving_tokens = own->context_tokens - job->shared_tokens;
    auto_replica(job->replica)->moving_tokens -= own->moving_tokens;
    auto_count_on(job, NULL);
}

static void call_ending(struct job *job)
{
    if (job->episode)
        auto_episode(job->episode)->shared_tokens = job->shared_tokens;
    struct job *heir = job->shared_tokens ? NULL : auto_sibling_on(job, job->replica, true);
    if (heir) /* it is now the one that stores the prompt */
        replica_share(job->replica, heir, 0);
    if (job->cut == CUT_WANTED || job->cut == CUT_ASKED)
        auto_replica(job->replica)->moving_tokens += auto_job(job)->moving_tokens;
    else
        auto_count_on(job, NULL);
}

static void job_ended(struct sched *s, uint64_t now_ns, struct job *job, const struct job_result *result)
{
    if (job->episode)
        contexts_add(job, result->output_tokens);
    auto_job_ended(s, now_ns, job, result);
    auto_revise_admission(s, now_ns);
}

const struct policy policy_auto = {
    .name = "auto",
    .priority = auto_priority,
    .place = auto_place,
    .place_rule = "most gain for the end of the wave",
    .replica_bytes = sizeof(struct auto_replica),
    .group_bytes = sizeof(struct auto_group),
    .start = start,
    .stop = stop,
    .fleet_changed = auto_survey_fleet,
    .replica_changed = replica_changed,
    .job_queued = auto_job_queued,
    .call_began = call_began,
    .cut_wanted = cut_wanted,
    .call_ending = call_ending,
    .job_ended = job_ended,
    .withholds = auto_withholds,
    .next_release = auto_next_release,
    .explain_withholding = auto_explain_withholding,
    .episode_forgotten = contexts_remove,
    .weights_changed = contexts_flush,
    .review = auto_review,
};
