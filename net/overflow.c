#include "net/overflow.h"

#include "base/list.h"
#include "net/limits.h"

#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#define MOST_NEWCOMERS 8
#define MOST_LOTS 256
#define LOOKED_AT_ONCE 1024
#define PATIENCE_MICROS 250000 /* A newcomer has this long to send its first bytes. */

/* A connection that is accepted and not yet parked, because it has sent nothing or there was no room. */
struct newcomer {
    struct link link;
    struct overflow *overflow;
    struct event readable;
};

/* A socket pair whose buffer holds a few hundred parked connections. The sending end is closed once it is full. */
struct lot {
    struct link link;
    int in, out;
    size_t count;
};

struct park {
    struct list lots;
    size_t count;
};

struct overflow {
    struct event_base *base;
    const struct overflow_events *events;
    void *arg;
    struct list newcomers;
    struct park bulk, silent;
};

struct envelope {
    char byte;
    struct iovec vector;
    struct msghdr message;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
};

static struct cmsghdr *envelope_init(struct envelope *envelope)
{
    *envelope = (struct envelope){.vector = {&envelope->byte, 1}};
    envelope->message = (struct msghdr){.msg_iov = &envelope->vector,
                                        .msg_iovlen = 1,
                                        .msg_control = envelope->control,
                                        .msg_controllen = sizeof envelope->control};
    return (struct cmsghdr *)envelope->control;
}

static bool send_to(struct lot *lot, int fd)
{
    struct envelope envelope;
    struct cmsghdr *header = envelope_init(&envelope);
    *header = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &fd, sizeof fd);
    bool sent = lot && lot->in >= 0 && sendmsg(lot->in, &envelope.message, MSG_NOSIGNAL) == 1;
    if (sent)
        lot->count++;
    return sent;
}

static void seal(struct lot *lot)
{
    if (lot && lot->in >= 0) {
        close(lot->in);
        lot->in = -1;
    }
}

static void lot_free(struct park *park, struct lot *lot)
{
    seal(lot);
    close(lot->out);
    list_remove(&park->lots, &lot->link);
    free(lot);
}

/* This can fail, since the kernel parks no more connections for one user than the descriptor limit. */
static bool park_in(struct park *park, int fd)
{
    struct lot *lot = LIST_LAST_OF(&park->lots, struct lot, link);
    int ends[2];
    if (!send_to(lot, fd)) {
        seal(lot);
        if (park->lots.count == MOST_LOTS ||
            socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) != 0)
            return false;
        lot = mem_zalloc(sizeof *lot);
        *lot = (struct lot){.in = ends[0], .out = ends[1]};
        list_append(&park->lots, &lot->link);
        if (!send_to(lot, fd)) {
            lot_free(park, lot);
            return false;
        }
    }
    park->count++;
    close(fd);
    return true;
}

/* With no descriptor free, the kernel would close the socket instead of handing it over. So this looks first. */
static int unpark(struct park *park)
{
    struct lot *lot = LIST_FIRST_OF(&park->lots, struct lot, link);
    struct envelope envelope;
    struct cmsghdr *header = envelope_init(&envelope);
    int fd;
    if (!lot || recvmsg(lot->out, &envelope.message, MSG_PEEK | MSG_CMSG_CLOEXEC) != 1 ||
        envelope.message.msg_flags & MSG_CTRUNC)
        return -1;
    memcpy(&fd, CMSG_DATA(header), sizeof fd);
    recv(lot->out, &envelope.byte, 1, 0);
    park->count--;
    if (--lot->count == 0)
        lot_free(park, lot);
    return fd;
}

/* Frees the newcomer, and returns its socket. */
static int dismiss(struct newcomer *newcomer)
{
    struct overflow *overflow = newcomer->overflow;
    int fd = event_get_fd(&newcomer->readable);
    event_del(&newcomer->readable);
    list_remove(&overflow->newcomers, &newcomer->link);
    free(newcomer);
    overflow->events->has_room(overflow->arg);
    return fd;
}

static void on_newcomer(evutil_socket_t fd, short what, void *arg)
{
    (void)what;
    struct newcomer *newcomer = arg;
    struct overflow *overflow = newcomer->overflow;
    enum arrival arrival = peek_arrival(fd);
    if (arrival == ARRIVAL_OTHER)
        overflow->events->urgent(overflow->arg, dismiss(newcomer));
    else if (park_in(arrival == ARRIVAL_BULK ? &overflow->bulk : &overflow->silent, fd))
        dismiss(newcomer);
}

void overflow_look_again(struct overflow *overflow)
{
    int fd;
    for (size_t left = MIN(overflow->silent.count, LOOKED_AT_ONCE); left && (fd = unpark(&overflow->silent)) >= 0;
         left--) {
        enum arrival arrival = peek_arrival(fd);
        if (arrival == ARRIVAL_OTHER || !park_in(arrival == ARRIVAL_BULK ? &overflow->bulk : &overflow->silent, fd))
            overflow->events->urgent(overflow->arg, fd);
    }
}

bool overflow_add(struct overflow *overflow, int fd)
{
    struct newcomer *newcomer = mem_zalloc(sizeof *newcomer);
    newcomer->overflow = overflow;
    list_append(&overflow->newcomers, &newcomer->link);
    event_assign(&newcomer->readable, overflow->base, fd, EV_READ, on_newcomer, newcomer);
    event_add(&newcomer->readable, &(struct timeval){0, PATIENCE_MICROS});
    return overflow->newcomers.count < MOST_NEWCOMERS;
}

int overflow_take(struct overflow *overflow)
{
    struct newcomer *newcomer = LIST_FIRST_OF(&overflow->newcomers, struct newcomer, link);
    if (overflow->bulk.count || overflow->silent.count)
        return unpark(overflow->bulk.count ? &overflow->bulk : &overflow->silent);
    return newcomer ? dismiss(newcomer) : -1;
}

size_t overflow_count(const struct overflow *overflow)
{
    return overflow->bulk.count + overflow->silent.count + overflow->newcomers.count;
}

struct overflow *overflow_new(struct event_base *base, const struct overflow_events *events, void *arg)
{
    struct overflow *overflow = mem_zalloc(sizeof *overflow);
    *overflow = (struct overflow){.base = base, .events = events, .arg = arg};
    return overflow;
}

void overflow_free(struct overflow *overflow)
{
    LIST_FOR_EACH (newcomer, &overflow->newcomers, struct newcomer, link)
        close(dismiss(newcomer));
    LIST_FOR_EACH (lot, &overflow->bulk.lots, struct lot, link)
        lot_free(&overflow->bulk, lot);
    LIST_FOR_EACH (lot, &overflow->silent.lots, struct lot, link)
        lot_free(&overflow->silent, lot);
    free(overflow);
}
