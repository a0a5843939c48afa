#include "net/limits.h"

#include "net/files.h"
#include "net/url.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#define LEAST_RESERVE 48 /* Files and threads take about half of these. */
#define MOST_RESERVE 1024
#define LEAST_CONNECTIONS 4

struct usage usage = {.most_bulk_sockets = SIZE_MAX, .most_clients = SIZE_MAX};

void lower_to_file(const char *path, uint64_t *most)
{
    struct buf text = {0};
    uint64_t limit;
    if (read_file(path, &text, ERROR_IGNORED) && str_to_u64(str_trim(buf_str(&text)), &limit))
        *most = MIN(*most, limit);
    buf_free(&text);
}

/* Any cgroup on the way up may hold the limit, as that of a Slurm job does. */
static uint64_t memory_available(void)
{
    uint64_t bytes = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    struct rlimit space;
    if (getrlimit(RLIMIT_AS, &space) == 0)
        bytes = MIN(bytes, space.rlim_cur);
    struct buf groups = {0};
    read_file("/proc/self/cgroup", &groups, ERROR_IGNORED);
    for (struct str rest = buf_str(&groups), line, id, controllers; str_next(&rest, '\n', &line);) {
        if (!str_next(&line, ':', &id) || !str_next(&line, ':', &controllers) ||
            (controllers.len && !str_is(controllers, "memory")))
            continue;
        for (size_t end = 0; line.ptr && end <= line.len; end++) {
            if (end < line.len && line.ptr[end] != '/')
                continue;
            char *path = mem_printf("/sys/fs/cgroup%s%.*s/memory.%s", controllers.len ? "/memory" : "", (int)end,
                                    line.ptr, controllers.len ? "limit_in_bytes" : "max");
            lower_to_file(path, &bytes);
            free(path);
        }
    }
    buf_free(&groups);
    return bytes;
}

static size_t less(size_t count, size_t taken, size_t least)
{
    return count > taken + least ? count - taken : least;
}

void limits_set(const struct limits *limits)
{
    usage.limits = *limits;
    if (!limits->max_memory)
        usage.limits.max_memory = memory_available() / 2;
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
