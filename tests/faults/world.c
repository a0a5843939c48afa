/* What every part of a run shares: its random numbers, its log and its verdict. */
#include "tests/faults/world.h"

#include "base/hash.h"
#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>

struct world world;
uint64_t sightings[SIGHTS];

uint64_t random_below(uint64_t limit)
{
    __extension__ typedef unsigned __int128 wide;
    return (uint64_t)((wide)random_next(&world.random) * limit >> 64);
}

uint64_t random_between(uint64_t least, uint64_t most)
{
    return least + random_below(most - least + 1);
}

bool one_in(uint64_t count)
{
    return random_below(count) == 0;
}

uint64_t trouble_for(uint64_t span_ns)
{
    world.trouble_until_ns = MAX(world.trouble_until_ns, world.now_ns + span_ns);
    return span_ns;
}

struct past_update *world_add_update(int version, uint64_t began_ns)
{
    if (world.update_count == MAX_UPDATES)
        violation("the daemon has begun far more updates than it was asked for");
    else
        world.updates[world.update_count++] = (struct past_update){.version = version, .began_ns = began_ns};
    return &world.updates[world.update_count - 1];
}

int version_number(struct str text)
{
    uint64_t number;
    if (text.len >= 2 && *text.ptr == '"')
        text = str_slice(text, 1, text.len - 1);
    return str_to_u64(text, &number) ? (int)number : -1;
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

void print_note(const char *format, ...)
{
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
