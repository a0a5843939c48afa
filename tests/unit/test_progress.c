/* The estimated progress of a replica's batch, as the engine's samples correct it. */
#include "scheduler/replica.h"
#include "test.h"

#define PROMPT_TOKENS 100

static void sample(struct replica *replica, uint64_t seconds, double running, double generated)
{
    replica_take_sample(replica, &(struct replica_sample){running, 0, NAN, generated, NAN, NAN, NAN, {0, 0, 0}},
                        seconds * SECOND);
}

static void add(struct replica *replica, struct job *job, uint64_t seconds)
{
    *job = (struct job){.spec = {.width = 1, .prompt_tokens = PROMPT_TOKENS, .max_tokens = NO_TOKEN_LIMIT}};
    replica_add_job(replica, job, seconds * SECOND);
}

/* The engine's counter has proved live on an earlier job. Now one has run for three seconds, at 100 steps a second. */
static void start(struct replica *replica, struct job *job)
{
    replica_init(replica, 0);
    replica->spec.slots = 100;
    replica->counter_live = true;
    add(replica, job, 1);
    for (uint64_t second = 1; second <= 4; second++)
        sample(replica, second, 1, 100 * ((double)second - 1));
    assert_near(job_progress(job, 4 * SECOND), 300, 1e-6);
}

TEST(a_stall_takes_back_from_each_job_only_what_it_was_credited)
{
    struct replica replica;
    struct job first, second;
    start(&replica, &first);
    add(&replica, &second, 9);
    sample(&replica, 10, 2, 300);
    struct batch batch = replica_batch(&replica, 10 * SECOND);
    assert_near(batch.context_min, PROMPT_TOKENS, 1e-6);
    assert_near(batch.context_max, PROMPT_TOKENS + 300, 1e-6);
    replica_free(&replica);
}

TEST(jobs_that_the_engine_has_yet_to_take_in_add_no_tokens_and_teach_no_cost)
{
    struct replica replica;
    struct job jobs[50];
    start(&replica, &jobs[0]);
    for (size_t i = 1; i < COUNT_OF(jobs); i++)
        add(&replica, &jobs[i], 4);
    sample(&replica, 4, 1, 300);
    double pools = replica.fit.pools;
    sample(&replica, 14, 1, 1300);
    assert_near(replica_batch(&replica, 14 * SECOND).context_sum, 50 * PROMPT_TOKENS + 1300, 1e-6);
    assert_near(replica.fit.pools, pools, 0);
    replica_free(&replica);
}

RUN_TESTS(cmocka_unit_test(a_stall_takes_back_from_each_job_only_what_it_was_credited),
          cmocka_unit_test(jobs_that_the_engine_has_yet_to_take_in_add_no_tokens_and_teach_no_cost))
