/* Who frees a task's job, and who hears of it, wherever a cancellation falls. */
#include "net/worker.h"
#include "tests/unit/test.h"

#include <pthread.h>
#include <semaphore.h>

struct job {
    sem_t begun, may_end;
    int worked, done, freed;
    pthread_t thread;
    struct task *task;
    struct job *cancels; /* when this one is done */
};

static struct event_base *base;

static void work(void *arg)
{
    struct job *job = arg;
    sem_post(&job->begun);
    sem_wait(&job->may_end);
    job->worked++;
    job->thread = pthread_self();
}

static void on_done(void *owner, void *arg)
{
    struct job *job = arg;
    assert_ptr_equal(owner, &base);
    assert_null(job->task);
    assert_int_equal(job->freed, 0);
    job->done++;
    if (job->cancels)
        task_cancel(&job->cancels->task);
}

static void count_free(void *arg)
{
    ((struct job *)arg)->freed++;
}

static const struct task_type plain = {.work = work, .done = on_done, .free = count_free};
static const struct task_type keeping = {.work = work, .done = on_done, .free = count_free, .done_keeps_job = true};

static void start(struct worker *worker, const struct task_type *type, struct job *job, bool blocks)
{
    *job = (struct job){0};
    sem_init(&job->begun, 0, 0);
    sem_init(&job->may_end, 0, !blocks);
    task_start(&job->task, worker, type, job, &base);
    assert_non_null(job->task);
}

static void assert_counts(const struct job *job, int worked, int done, int freed)
{
    assert_null(job->task);
    assert_int_equal(job->worked, worked);
    assert_int_equal(job->done, done);
    assert_int_equal(job->freed, freed);
}

static struct worker *set_up(void)
{
    base = loop_new(false);
    return worker_new(base);
}

static void tear_down(struct worker *worker)
{
    worker_free(worker);
    event_base_free(base);
}

TEST(works_off_the_loop_and_reports_on_it)
{
    struct worker *worker = set_up();
    struct job freed, kept;
    start(worker, &plain, &freed, false);
    start(worker, &keeping, &kept, false);
    while (kept.task)
        event_base_loop(base, EVLOOP_ONCE);
    assert_counts(&freed, 1, 1, 1);
    assert_counts(&kept, 1, 1, 0);
    assert_false(pthread_equal(freed.thread, pthread_self()));
    task_cancel(&kept.task);
    tear_down(worker);
    assert_counts(&kept, 1, 1, 0);
}

TEST(cancelling_skips_queued_work_and_silences_running_work)
{
    struct worker *worker = set_up();
    struct job running, queued, last;
    start(worker, &keeping, &running, true);
    start(worker, &keeping, &queued, false);
    start(worker, &plain, &last, false);
    sem_wait(&running.begun);
    task_cancel(&queued.task);
    task_cancel(&running.task);
    assert_counts(&queued, 0, 0, 1);
    assert_counts(&running, 0, 0, 0);
    sem_post(&running.may_end);
    tear_down(worker);
    assert_counts(&running, 1, 0, 1);
    assert_counts(&queued, 0, 0, 1);
    assert_counts(&last, 1, 1, 1);
}

TEST(a_report_may_cancel_a_task_that_has_finished_too)
{
    struct worker *worker = set_up();
    struct job first, second, third;
    start(worker, &plain, &first, false);
    start(worker, &plain, &second, false);
    start(worker, &plain, &third, false);
    first.cancels = &second;
    sem_wait(&third.begun);
    tear_down(worker);
    assert_counts(&first, 1, 1, 1);
    assert_counts(&second, 1, 0, 1);
    assert_counts(&third, 1, 1, 1);
}

RUN_TESTS(cmocka_unit_test(works_off_the_loop_and_reports_on_it),
          cmocka_unit_test(cancelling_skips_queued_work_and_silences_running_work),
          cmocka_unit_test(a_report_may_cancel_a_task_that_has_finished_too))
