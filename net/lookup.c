/*
 * Lookups of one name share one query, so a slow name takes one thread however many ask for it. A thread ends when it
 * finds no query waiting. Nobody joins it, since getaddrinfo() cannot be interrupted and the process must exit
 * promptly.
 */
#include "net/lookup.h"

#include "base/list.h"

#include <errno.h>
#include <netinet/in.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define MOST_THREADS 8

struct query {
    struct link link; /* It is in pool.queries until it is answered. */
    struct endpoint endpoint;
    enum { WAITING, RUNNING, ANSWERED } stage;
    int answered_fd; /* This eventfd is never read, so that it wakes every lookup. */
    size_t refs;     /* Each of its lookups holds one, and so does its thread while it runs. */
    struct addresses found;
    struct error error;
};

struct lookup {
    struct event answered;
    struct query *query;
    uint16_t port;
    struct lookup **handle;
    lookup_done_fn *done;
    void *arg;
};

static struct {
    pthread_mutex_t lock; /* It guards the pool, and each query's link, stage and refs. */
    struct list queries;
    size_t threads;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void query_unref(struct query *query)
{
    if (--query->refs)
        return;
    if (query->stage == WAITING)
        list_remove(&pool.queries, &query->link);
    if (query->answered_fd >= 0)
        close(query->answered_fd);
    free(query);
}

static struct query *first_waiting(void)
{
    LIST_FOR_EACH (query, &pool.queries, struct query, link)
        if (query->stage == WAITING)
            return query;
    return NULL;
}

static void *answer_queries(void *unused)
{
    pthread_detach(pthread_self());
    pthread_mutex_lock(&pool.lock);
    for (struct query *query; (query = first_waiting()); query_unref(query)) {
        query->stage = RUNNING;
        query->refs++;
        pthread_mutex_unlock(&pool.lock);
        endpoint_resolve(&query->endpoint, false, &query->found, &query->error);
        pthread_mutex_lock(&pool.lock);
        query->stage = ANSWERED;
        list_remove(&pool.queries, &query->link);
        eventfd_write(query->answered_fd, 1);
    }
    pool.threads--;
    pthread_mutex_unlock(&pool.lock);
    return unused;
}

/* A new query that can get no descriptor, or no thread at all, is answered at once with that error. */
static struct query *query_for(const struct endpoint *endpoint)
{
    LIST_FOR_EACH (query, &pool.queries, struct query, link)
        if (strcmp(query->endpoint.host, endpoint->host) == 0)
            return query;
    struct query *query = mem_zalloc(sizeof *query);
    query->endpoint = *endpoint;
    query->answered_fd = eventfd(0, EFD_CLOEXEC);
    int failure = query->answered_fd < 0 ? errno : 0;
    pthread_t thread;
    if (!failure && pool.threads < MOST_THREADS && !(failure = pthread_create(&thread, NULL, answer_queries, NULL)))
        pool.threads++;
    if (query->answered_fd >= 0 && pool.threads) {
        list_append(&pool.queries, &query->link);
    } else {
        query->stage = ANSWERED;
        error_set(&query->error, "cannot resolve %s: %s", endpoint->host, strerror(failure));
    }
    return query;
}

static void on_answered(evutil_socket_t fd, short what, void *arg)
{
    (void)fd, (void)what;
    struct lookup lookup = *(struct lookup *)arg;
    pthread_mutex_lock(&pool.lock);
    struct addresses found = lookup.query->found;
    struct error error = lookup.query->error;
    pthread_mutex_unlock(&pool.lock);
    for (size_t i = 0; i < found.count; i++) /* IPv4 and IPv6 keep the port in the same place. */
        ((struct sockaddr_in *)&found.items[i].storage)->sin_port = htons(lookup.port);
    lookup_cancel(lookup.handle);
    lookup.done(lookup.arg, &found, &error);
}

void lookup_start(struct lookup **handle, struct event_base *base, const struct endpoint *endpoint,
                  lookup_done_fn *done, void *arg)
{
    struct lookup *lookup = *handle = mem_zalloc(sizeof *lookup);
    pthread_mutex_lock(&pool.lock);
    struct query *query = query_for(endpoint);
    query->refs++;
    bool failed = query->stage == ANSWERED;
    pthread_mutex_unlock(&pool.lock);
    *lookup = (struct lookup){.query = query, .port = endpoint->port, .handle = handle, .done = done, .arg = arg};
    event_assign(&lookup->answered, base, query->answered_fd, EV_READ, on_answered, lookup);
    if (failed)
        event_active(&lookup->answered, EV_READ, 0);
    else
        event_add(&lookup->answered, NULL);
}

void lookup_cancel(struct lookup **handle)
{
    struct lookup *lookup = *handle;
    if (!lookup)
        return;
    *handle = NULL;
    event_del(&lookup->answered);
    pthread_mutex_lock(&pool.lock);
    query_unref(lookup->query);
    pthread_mutex_unlock(&pool.lock);
    free(lookup);
}
