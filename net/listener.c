#include "net/listener.h"

#include "base/log.h"
#include "net/conn.h"

#include <errno.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <unistd.h>

#define BACKLOG 65535 /* A wave connects all at once; the kernel lowers this to somaxconn. */
#define ACCEPTS_PER_TURN 256
#define RETRY_NS (100 * MILLISECOND)

struct listener {
    bool (*accepted)(void *arg, int fd);
    void *arg;
    struct event sockets[MAX_ADDRESSES];
    size_t count;
    struct timer retry;
    bool starved;
};

static void start_accepting(void *arg)
{
    struct listener *listener = arg;
    for (size_t i = 0; i < listener->count; i++)
        event_add(&listener->sockets[i], NULL);
}

void listener_resume(struct listener *listener)
{
    if (!listener->retry.due_ns)
        start_accepting(listener);
}

static void stop_accepting(struct listener *listener)
{
    for (size_t i = 0; i < listener->count; i++)
        event_del(&listener->sockets[i]);
}

/* When descriptors or memory run out, connections wait in the backlog until some are free. */
static void back_off(struct listener *listener)
{
    if (!listener->starved)
        log_warn("cannot accept connections for now: %s", strerror(errno));
    listener->starved = true;
    stop_accepting(listener);
    timer_after(&listener->retry, RETRY_NS);
}

static void on_connection(evutil_socket_t fd, short what, void *arg)
{
    (void)what;
    struct listener *listener = arg;
    for (int i = 0; i < ACCEPTS_PER_TURN; i++) {
        int client = accept4(fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (client >= 0) {
            if (listener->accepted(listener->arg, client))
                continue;
            stop_accepting(listener);
            return;
        }
        if (errno == EAGAIN) {
            listener->starved = false;
            return;
        }
        if (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM) {
            back_off(listener);
            return;
        }
    }
}

/* Returns the socket, or -1 with errno set. */
static int open_socket(struct address *address, uint16_t *port)
{
    struct sockaddr *raw = (struct sockaddr *)&address->storage;
    in_port_t *field =
        raw->sa_family == AF_INET ? &((struct sockaddr_in *)raw)->sin_port : &((struct sockaddr_in6 *)raw)->sin6_port;
    int fd = socket(raw->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -1;
    *field = htons(*port);
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    socket_tune(fd);
    if (bind(fd, raw, address->length) || listen(fd, BACKLOG) || getsockname(fd, raw, &address->length)) {
        int cause = errno;
        close(fd);
        errno = cause;
        return -1;
    }
    *port = ntohs(*field);
    return fd;
}

struct listener *listener_new(struct event_base *base, struct endpoint *endpoint, bool (*accepted)(void *arg, int fd),
                              void *arg, struct error *error)
{
    struct addresses addresses;
    if (!endpoint_resolve(endpoint, false, &addresses, error))
        return NULL;
    struct listener *listener = mem_zalloc(sizeof *listener);
    *listener = (struct listener){.accepted = accepted, .arg = arg};
    timer_init(&listener->retry, base, start_accepting, listener);
    int cause = 0;
    for (size_t i = 0; i < addresses.count && cause != EADDRINUSE; i++) {
        int fd = open_socket(&addresses.items[i], &endpoint->port);
        if (fd < 0)
            cause = errno;
        else
            event_assign(&listener->sockets[listener->count++], base, fd, EV_READ | EV_PERSIST, on_connection,
                         listener);
    }
    if (!listener->count || cause == EADDRINUSE) {
        error_set(error, "cannot listen on %s port %u: %s", endpoint->host, endpoint->port, strerror(cause));
        listener_free(listener);
        return NULL;
    }
    start_accepting(listener);
    return listener;
}

void listener_free(struct listener *listener)
{
    if (!listener)
        return;
    for (size_t i = 0; i < listener->count; i++) {
        event_del(&listener->sockets[i]);
        close(event_get_fd(&listener->sockets[i]));
    }
    timer_stop(&listener->retry);
    free(listener);
}
