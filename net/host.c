#include "net/host.h"

#include "net/files.h"

#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

void lower_to_file(const char *path, uint64_t *most)
{
    struct buf text = {0};
    uint64_t limit;
    if (read_file(path, &text, ERROR_IGNORED) && str_to_u64(str_trim(buf_str(&text)), &limit))
        *most = MIN(*most, limit);
    buf_free(&text);
}

/* Any cgroup on the way up may hold the limit, as that of a Slurm job does. */
uint64_t host_memory_limit(void)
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

uint64_t host_memory_available(void)
{
    struct buf text = {0};
    read_file("/proc/meminfo", &text, ERROR_IGNORED);
    const char *line = strstr(buf_text(&text), "MemAvailable:");
    uint64_t bytes = line ? strtoull(line + strlen("MemAvailable:"), NULL, 10) * KIB : UINT64_MAX;
    buf_free(&text);
    return bytes;
}
