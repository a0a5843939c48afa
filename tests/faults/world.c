#include "tests/faults/world.h"

#include "base/hash.h"
#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>

struct world world;
uint64_t sightings[SIGHTS];

uint64_t random_below(uint64_t limit)
{
    return random_next(&world.random) % limit;
}

uint64_t random_between(uint64_t least, uint64_t most)
{
    return least + random_below(most - least + 1);
}

bool one_in(uint64_t count)
{
    return random_below(count) == 0;
}

#define PRINT_LINE(format, ...)         \
    do {                                \
        va_list rest;                   \
        va_start(rest, format);         \
        fprintf(stderr, __VA_ARGS__);   \
        vfprintf(stderr, format, rest); \
        fputc('\n', stderr);            \
        va_end(rest);                   \
    } while (0)

void note(const char *format, ...)
{
    if (world.verbose)
        PRINT_LINE(format, "%9.4f ", ns_to_seconds(world.now_ns));
}

void daemon_log(enum log_level level, const char *format, ...) IN_PLACE_OF(log_write) PRINTF_LIKE(2, 3);

void daemon_log(enum log_level level, const char *format, ...)
{
    if (world.verbose && !world.killed)
        PRINT_LINE(format, "%9.4f tailgate %s: ", ns_to_seconds(world.now_ns), log_level_name((int)level));
}

void violation(const char *format, ...)
{
    if (!world.failed)
        PRINT_LINE(format, "seed %llu, at %.4f s: ", (unsigned long long)world.seed, ns_to_seconds(world.now_ns));
    world.failed = world.over = true;
}
