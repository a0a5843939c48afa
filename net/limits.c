#include "net/limits.h"

#include "net/host.h"
#include "net/url.h"

#include <errno.h>
#include <sys/resource.h>
#include <sys/socket.h>

#define LEAST_RESERVE 48 /* Files and threads take about half of these. */
#define MOST_RESERVE 1024
#define LEAST_CONNECTIONS 4

struct usage usage = {.most_bulk_sockets = SIZE_MAX, .most_clients = SIZE_MAX};

static size_t less(size_t count, size_t taken, size_t least)
{
    return count > taken + least ? count - taken : least;
}

void limits_set(const struct limits *limits)
{
    usage.limits = *limits;
    if (!limits->max_memory)
        usage.limits.max_memory = host_memory_limit() / 2;
    struct rlimit descriptors;
    if (getrlimit(RLIMIT_NOFILE, &descriptors) != 0)
        return;
    size_t all = (size_t)MIN(descriptors.rlim_max, INT32_MAX); /* loop_new() raises the soft limit to this. */
    usage.most_bulk_sockets = less(all, MIN(MAX(all / 16, LEAST_RESERVE), MOST_RESERVE), 2 * LEAST_CONNECTIONS);
    usage.most_clients = less(usage.most_bulk_sockets, MAX(all / 8, LEAST_CONNECTIONS), LEAST_CONNECTIONS);
}

enum arrival peek_arrival(int fd)
{
    char start[384]; /* The target may begin with a scheme and a host. */
    ssize_t count = recv(fd, start, sizeof start, MSG_PEEK);
    if (count <= 0)
        return count < 0 && (errno == EAGAIN || errno == EINTR) ? ARRIVAL_NOT_YET : ARRIVAL_OTHER;
    struct str rest = {start, (size_t)count}, method, target, path;
    bool whole = str_next(&rest, ' ', &method) && str_next(&rest, ' ', &target) && str_next(&target, '?', &path) &&
                 (rest.ptr || target.ptr);
    if (!whole)
        return count < (ssize_t)sizeof start ? ARRIVAL_NOT_YET : ARRIVAL_OTHER;
    struct url url;
    if (url_split_target(path, &url))
        path = url.path;
    return usage.limits.is_bulk && usage.limits.is_bulk(path) ? ARRIVAL_BULK : ARRIVAL_OTHER;
}
