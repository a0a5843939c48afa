/*
 * What a policy is. It only chooses: what goes next, where, and what should yield. The core keeps the queue, the caps
 * and the health. A simple policy is a row in policies.c. One that keeps state has a folder, as auto/ does.
 */
#pragma once

#include "scheduler/replica.h"

struct buf;
struct episode;
struct sched;

enum hint { HINT_NONE, HINT_PREDICTED_TOKENS, HINT_EXACT_TOKENS };

/* The job at the head of a queue, and the replicas that have a slot for it. There is at least one. */
struct offer {
    struct job *job; /* unless it is overdue, a policy may put another queued job of its lane and wave here */
    struct replica *const *replicas;
    size_t count;
    bool overdue;
    uint64_t now_ns;
};

struct policy {
    const char *name;
    enum hint needs; /* only a policy that needs exact lengths is shown them */
    bool uncapped;   /* it sends everything at once */

    /* Asked each time that a job joins the queue, and again when its group learns something. */
    struct priority (*priority)(const struct job *job);

    /* Returns one of the offer's replicas, or NULL to leave the job queued. It may lower the job's `prefill_tokens`. */
    struct replica *(*place)(struct sched *s, struct offer *offer);
    const char *place_rule; /* for the trace */

    /* The rest is optional. Each replica and group gets so many bytes of `policy_state`, zeroed. */
    size_t replica_bytes, group_bytes;

    /* These make and free the scheduler's own `policy_state`. */
    void (*start)(struct sched *s);
    void (*stop)(struct sched *s);

    /* The specs of some replicas have changed. It is called once for all of them, before a job is queued or placed. */
    void (*fleet_changed)(struct sched *s);

    /* The replica has been polled, or a call has left it. */
    void (*replica_changed)(struct sched *s, uint64_t now_ns, struct replica *replica);

    /* The job is about to get its priority and join the queue, for the first time or again. */
    void (*job_queued)(struct sched *s, uint64_t now_ns, struct job *job);

    /* Returns the most tokens that the call may make before the job is placed again, or 0 for no limit. */
    uint32_t (*call_began)(struct sched *s, uint64_t now_ns, struct job *job);

    /* The gate or the policy itself has called sched_cut() on the job. */
    void (*cut_wanted)(struct job *job);

    /* The job is about to leave its replica, and `cut` still says whether a cut was under way. */
    void (*call_ending)(struct job *job);
    void (*job_ended)(struct sched *s, uint64_t now_ns, struct job *job, const struct job_result *result);

    /*
     * The first may keep a job that has yet to run out of the queue, and then sets its priority among such jobs. The
     * second returns one that may now join the queue, or else sets the scheduler's `release_ns`. The third tells the
     * user why jobs are withheld. A policy has all three or none.
     */
    bool (*withholds)(struct sched *s, uint64_t now_ns, struct job *job);
    struct job *(*next_release)(struct sched *s, uint64_t now_ns);
    void (*explain_withholding)(const struct sched *s, uint64_t now_ns, struct buf *out);

    void (*episode_forgotten)(struct episode *episode);
    void (*weights_changed)(struct sched *s);

    /* Called at the scheduler's `review_ns`, which the policy sets, to look for running jobs that should be cut. */
    void (*review)(struct sched *s, uint64_t now_ns);
};

/* The name of each policy that TAILGATE_POLICY can choose, and NULL past the last. */
const char *policy_name(int index);
const struct policy *policy_at(int index);

/* The priority of a policy that leaves jobs in their order of arrival. */
struct priority priority_by_arrival(const struct job *job);
