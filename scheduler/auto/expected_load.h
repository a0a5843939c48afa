/* What the `auto` policy keeps for each job and each replica. plan.h says how it is used. */
#pragma once

#include "base/list.h"
#include "scheduler/cost.h"

/* What is expected of a job from here on. Stakes add up. */
struct expected_load {
    double jobs;
    double urgency, urgent_tokens; /* a high moment of the tokens that remain, and the next */
    double remaining_tokens, remaining_area;
    double sequences, context_tokens; /* means over the span that is planned for */
    double growth_tokens;             /* of its KV memory, in the near future */
};

struct job_plan {
    struct expected_load expected_load;
    struct replica *counted_on; /* whose sum holds the stake: where it runs, or is bound for; or NULL */
    double context_tokens;      /* of all its sequences, when it was last appraised */
    double slot_tokens;         /* the plan's, at that time */

    struct replica *home; /* where its first `home_tokens` are probably cached; or NULL */
    uint32_t home_tokens;

    enum { CUT_NONE, CUT_WANTED, CUT_ASKED, CUT_LOST } cut;
    const char *cut_reason;
    double moving_tokens; /* what it takes off its replica, and brings to `counted_on` */
    double cut_at_step;
    uint32_t cuts;
    struct link cut_link;
};

struct replica_plan {
    struct expected_load sum;
    struct step_cost cost; /* its own, or the fleet's until that is known */
    double moving_tokens;  /* of context on its way here, less what is about to leave */
    uint64_t review_ns;    /* when its batch is next looked over; 0 for never */
    uint64_t thorough_ns;  /* when that is next done for more than its memory */
};
