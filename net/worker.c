#include "net/worker.h"

#include "base/list.h"
#include "base/log.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

struct task {
    struct link link;
    struct worker *worker;
    struct task_type type;
    void *job, *owner;
    struct task **handle;
    bool begun; /* The worker's lock guards this. */
};

struct worker {
    pthread_t thread;
    int wake_fd;
    struct event wake;
    size_t unreported; /* So many tasks have not ended. Only the loop uses this. */

    pthread_mutex_t lock; /* It guards the rest. */
    pthread_cond_t changed;
    struct list waiting, finished;
    bool stopping;
};

static void *run_tasks(void *arg)
{
    struct worker *worker = arg;
    pthread_mutex_lock(&worker->lock);
    while (!worker->stopping) {
        struct task *task = LIST_FIRST_OF(&worker->waiting, struct task, link);
        if (!task) {
            pthread_cond_wait(&worker->changed, &worker->lock);
            continue;
        }
        list_remove(&worker->waiting, &task->link);
        task->begun = true;
        pthread_mutex_unlock(&worker->lock);
        if (task->type.work)
            task->type.work(task->job);
        pthread_mutex_lock(&worker->lock);
        list_append(&worker->finished, &task->link);
        pthread_cond_broadcast(&worker->changed);
        eventfd_write(worker->wake_fd, 1);
    }
    pthread_mutex_unlock(&worker->lock);
    return NULL;
}

static void task_end(struct task *task)
{
    if (task->handle)
        *task->handle = NULL;
    task->worker->unreported--;
    if (task->type.done)
        task->type.done(task->owner, task->job);
    if (task->type.free && !task->type.done_keeps_job)
        task->type.free(task->job);
    free(task);
}

static void report(struct worker *worker, bool wait)
{
    pthread_mutex_lock(&worker->lock);
    while (wait && !worker->finished.count)
        pthread_cond_wait(&worker->changed, &worker->lock);
    struct list finished = worker->finished;
    worker->finished = (struct list){0};
    pthread_mutex_unlock(&worker->lock);
    LIST_FOR_EACH (task, &finished, struct task, link)
        task_end(task);
}

static void on_wake(evutil_socket_t fd, short what, void *arg)
{
    (void)what;
    eventfd_t count;
    eventfd_read(fd, &count);
    report(arg, false);
}

struct worker *worker_new(struct event_base *base)
{
    struct worker *worker = mem_zalloc(sizeof *worker);
    pthread_mutex_init(&worker->lock, NULL);
    pthread_cond_init(&worker->changed, NULL);
    worker->wake_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    int failure = worker->wake_fd < 0 ? errno : pthread_create(&worker->thread, NULL, run_tasks, worker);
    if (failure) {
        log_error("cannot start a thread: %s", strerror(failure));
        log_stop_thread();
        abort();
    }
    event_assign(&worker->wake, base, worker->wake_fd, EV_READ | EV_PERSIST, on_wake, worker);
    event_add(&worker->wake, NULL);
    return worker;
}

void worker_free(struct worker *worker)
{
    if (!worker)
        return;
    while (worker->unreported)
        report(worker, true);
    pthread_mutex_lock(&worker->lock);
    worker->stopping = true;
    pthread_cond_broadcast(&worker->changed);
    pthread_mutex_unlock(&worker->lock);
    pthread_join(worker->thread, NULL);
    event_del(&worker->wake);
    close(worker->wake_fd);
    free(worker);
}

void task_start(struct task **handle, struct worker *worker, const struct task_type *type, void *job, void *owner)
{
    struct task *task = mem_zalloc(sizeof *task);
    *task = (struct task){.worker = worker, .type = *type, .job = job, .owner = owner, .handle = handle};
    if (handle)
        *handle = task;
    worker->unreported++;
    pthread_mutex_lock(&worker->lock);
    list_append(&worker->waiting, &task->link);
    pthread_cond_broadcast(&worker->changed);
    pthread_mutex_unlock(&worker->lock);
}

void task_cancel(struct task **handle)
{
    struct task *task = *handle;
    if (!task)
        return;
    *handle = NULL;
    task->handle = NULL;
    task->type.done = NULL;
    task->type.done_keeps_job = false;
    pthread_mutex_lock(&task->worker->lock);
    bool skipped = !task->begun;
    if (skipped)
        list_remove(&task->worker->waiting, &task->link);
    pthread_mutex_unlock(&task->worker->lock);
    if (skipped)
        task_end(task);
}
