/* The file is a row of slots, each for one block. It is written from the loop, and counts on the page cache for speed.
 */
#include "net/stash.h"

#include "base/log.h"
#include "net/limits.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define BLOCK_BYTES (12 * KIB) /* This is a whole number of pages, and jemalloc would add a page to a larger block. */
#define SMALL_BYTES 512        /* A stash that is no longer than this is not worth a slot. */

struct stash_block {
    char *memory; /* This is NULL if the block is in the file. */
    uint32_t slot;
    uint16_t start, end; /* The bytes before `start` have been dropped. */
};

static struct {
    int fd;
    uint64_t most_slots;
    uint32_t slots; /* The file is so many slots long. */
    VEC(uint32_t) free_slots;
    bool announced, warned;
} file = {.fd = -1};

static bool note_problem(const char *problem)
{
    if (!file.warned)
        log_warn("what exceeds TAILGATE_MAX_MEMORY cannot be spilled to %s: %s", usage.limits.spill_folder, problem);
    file.warned = true;
    usage.spill_problem = problem;
    return false;
}

static bool open_file(void)
{
    char *path = mem_printf("%s/spill", usage.limits.spill_folder);
    unlink(path);
    file.fd = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    bool opened = file.fd >= 0 || note_problem(strerror(errno));
    unlink(path);
    free(path);
    struct statvfs disk;
    uint64_t most = usage.limits.max_spill;
    if (opened && !most && fstatvfs(file.fd, &disk) == 0)
        most = (uint64_t)disk.f_bavail * disk.f_frsize / 2;
    file.most_slots = MIN(most / BLOCK_BYTES, UINT32_MAX);
    if (opened && !file.announced)
        log_info("half of TAILGATE_MAX_MEMORY is in use, so tokens and replies are spilled to %s",
                 usage.limits.spill_folder);
    file.announced |= opened;
    return opened;
}

/* Closing the file gives its room back to the disk. */
static void close_if_unused(void)
{
    if (usage.spilled_bytes)
        return;
    close(file.fd);
    file.fd = -1;
    file.slots = 0;
    free(file.free_slots.items);
    file.free_slots.items = NULL;
    file.free_slots.count = file.free_slots.capacity = 0;
}

static bool take_slot(uint32_t *slot)
{
    if (!usage.limits.spill_folder || (file.fd < 0 && !open_file()))
        return false;
    if (!file.free_slots.count && file.slots >= file.most_slots) {
        close_if_unused();
        return note_problem("the spill file has reached TAILGATE_MAX_SPILL");
    }
    *slot = file.free_slots.count ? file.free_slots.items[--file.free_slots.count] : file.slots++;
    usage.spilled_bytes += BLOCK_BYTES;
    return true;
}

static void give_slot_back(uint32_t slot)
{
    VEC_ADD(&file.free_slots, slot);
    usage.spilled_bytes -= BLOCK_BYTES;
    close_if_unused();
}

/* Appends as much of *data as the block has room for, and takes that off *data. */
static bool fill(struct stash_block *block, bool in_file, struct str *data)
{
    size_t count = MIN(data->len, BLOCK_BYTES - block->end);
    if (in_file) {
        ssize_t written = pwrite(file.fd, data->ptr, count, (off_t)(block->slot * BLOCK_BYTES + block->end));
        if (written != (ssize_t)count)
            return note_problem(strerror(written < 0 ? errno : ENOSPC));
        usage.spill_problem = NULL;
    } else {
        block->memory = mem_resize(block->memory, block->end + count);
        memcpy(block->memory + block->end, data->ptr, count);
        usage.buffer_bytes += count;
    }
    block->end += (uint16_t)count;
    *data = str_slice(*data, count, data->len);
    return true;
}

static bool add_some(struct stash *stash, bool in_file, struct str *data)
{
    struct stash_block *last = stash->blocks.count ? &stash->blocks.items[stash->blocks.count - 1] : NULL, fresh = {0};
    if (last && last->end < BLOCK_BYTES && in_file == !last->memory)
        return fill(last, in_file, data);
    if (in_file && !take_slot(&fresh.slot))
        return false;
    bool filled = fill(&fresh, in_file, data);
    if (filled)
        VEC_ADD(&stash->blocks, fresh);
    else
        give_slot_back(fresh.slot);
    return filled;
}

void stash_add(struct stash *stash, struct str data)
{
    stash->len += data.len;
    for (bool in_file = stash->len > SMALL_BYTES && !memory_is_plentiful(data.len); data.len;)
        in_file &= add_some(stash, in_file, &data);
}

static void move_blocks(struct stash *stash, struct stash *from)
{
    for (size_t i = from->first; i < from->blocks.count; i++)
        VEC_ADD(&stash->blocks, from->blocks.items[i]);
    stash->len += from->len;
    VEC_FREE(&from->blocks);
    *from = (struct stash){0};
}

/* Short ones are copied, or many of them would add up to much that is never spilled. */
void stash_move(struct stash *stash, struct stash *from)
{
    char text[4 * KIB];
    if (from->len > sizeof text) {
        move_blocks(stash, from);
        return;
    }
    stash_add(stash, (struct str){text, stash_peek(from, text, sizeof text)});
    stash_free(from);
}

/* The file stands in for memory, so losing it is as fatal as a page of swap that cannot be read. */
static void read_back(const struct stash_block *block, char *into, size_t count)
{
    if (pread(file.fd, into, count, (off_t)(block->slot * BLOCK_BYTES + block->start)) == (ssize_t)count)
        return;
    fprintf(stderr, "tailgate: cannot read the spill file in %s: %s\n", usage.limits.spill_folder, strerror(errno));
    abort();
}

size_t stash_peek(const struct stash *stash, char *into, size_t most)
{
    size_t copied = 0;
    for (size_t i = stash->first; i < stash->blocks.count && copied < most; i++) {
        const struct stash_block *block = &stash->blocks.items[i];
        size_t count = MIN(most - copied, (size_t)(block->end - block->start));
        if (block->memory)
            memcpy(into + copied, block->memory + block->start, count);
        else
            read_back(block, into + copied, count);
        copied += count;
    }
    return copied;
}

void stash_drop(struct stash *stash, uint64_t count)
{
    stash->len -= count;
    while (count) {
        struct stash_block *block = &stash->blocks.items[stash->first];
        size_t dropped = MIN(count, (size_t)(block->end - block->start));
        block->start += (uint16_t)dropped;
        count -= dropped;
        if (block->start < block->end)
            break;
        if (block->memory)
            usage.buffer_bytes -= block->end;
        else
            give_slot_back(block->slot);
        free(block->memory);
        stash->first++;
    }
    if (2 * stash->first > stash->blocks.count) {
        struct stash rest = {0};
        move_blocks(&rest, stash);
        *stash = rest;
    }
}

void stash_free(struct stash *stash)
{
    stash_drop(stash, stash->len);
}
