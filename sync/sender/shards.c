/*
 * Writes a source out as safetensors shards and their index, holding only a small piece of it at a time.
 *
 * A header comes first in its file, but is known only when the shard is complete. So each shard keeps a fixed room for
 * it, which the format lets us pad with spaces. The format allows no padding between tensors, so one that would lie
 * unaligned begins a new shard.
 */
#include "base/hash.h"
#include "base/json/write.h"
#include "net/files.h"
#include "net/host.h"
#include "sync/sender/gpu.h"
#include "sync/sender/safetensors.h"
#include "sync/sender/spool.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/vfs.h>
#include <unistd.h>

#define HEADER_ROOM (64 * KIB)
#define SHARD_BYTES (4096 * MIB)
#define PIECE_BYTES (256 * KIB)     /* A piece stays in the cache from the read, through the hash, to the write. */
#define GPU_PIECE_BYTES (8 * MIB)   /* This much makes a call to CUDA worth its cost. */
#define ROOM_CHECK_BYTES (64 * MIB) /* This much is written between looks at the free space. */

struct writer {
    XXH3_state_t hash;
    const char *folder;
    const struct sender_settings *settings;
    struct caller *caller;
    struct gpu *gpu;
    char *piece;
    uint64_t unchecked_bytes;
    struct buf index, header, entry;

    int fd; /* the open shard, or -1 */
    unsigned number;
    char name[40];
    uint64_t data_bytes;
};

uint64_t shards_room(const char *folder)
{
    struct statfs status;
    if (statfs(folder, &status))
        return UINT64_MAX;
    uint64_t disk = status.f_blocks ? (uint64_t)status.f_bavail * (uint64_t)status.f_bsize : UINT64_MAX;
    uint64_t memory = status.f_type == TMPFS_MAGIC ? MIN(host_memory_available(), host_memory_limit()) : UINT64_MAX;
    return MIN(disk, memory);
}

static bool cannot_write(const struct writer *writer, struct error *error)
{
    return FAIL(error, "cannot write %s/%s: %s", writer->folder, writer->name, strerror(errno));
}

static bool create(struct writer *writer, struct error *error)
{
    char *path = mem_printf("%s/%s", writer->folder, writer->name);
    writer->fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    bool created = writer->fd >= 0 || cannot_write(writer, error);
    free(path);
    return created;
}

/* Puts `start` at the start of the open file. A network file system may report a failed write only on closing. */
static bool finish(struct writer *writer, struct str start, struct error *error)
{
    bool good = (lseek(writer->fd, 0, SEEK_SET) == 0 && write_all(writer->fd, start)) || cannot_write(writer, error);
    if (close(writer->fd) && good)
        good = cannot_write(writer, error);
    writer->fd = -1;
    return good;
}

static bool begin_shard(struct writer *writer, struct error *error)
{
    uint64_t length = htole64(HEADER_ROOM - SAFETENSORS_PREFIX_BYTES);
    writer->header.len = writer->data_bytes = 0;
    buf_add(&writer->header, &length, sizeof length);
    buf_add_text(&writer->header, "{\"__metadata__\":{\"format\":\"pt\"}");
    snprintf(writer->name, sizeof writer->name, "model-%05u" SAFETENSORS_SUFFIX, ++writer->number);
    return create(writer, error) && (lseek(writer->fd, HEADER_ROOM, SEEK_SET) > 0 || cannot_write(writer, error));
}

static bool end_shard(struct writer *writer, struct error *error)
{
    json_close_object(&writer->header);
    while (writer->header.len < HEADER_ROOM)
        buf_add_char(&writer->header, ' ');
    return finish(writer, buf_str(&writer->header), error);
}

/* Whether the tensor can go into the open shard. Leaves its member of the header in `entry`. */
static bool fits(struct writer *writer, const struct weight *weight)
{
    writer->entry.len = 0;
    safetensors_put_entry(weight, writer->data_bytes, &writer->entry);
    return writer->fd >= 0 && writer->header.len + writer->entry.len + strlen(",}") <= HEADER_ROOM &&
           writer->data_bytes % MAX(weight->type->bits / 8, 1) == 0 &&
           (!writer->data_bytes || writer->data_bytes + weight->bytes <= SHARD_BYTES);
}

static bool place(struct writer *writer, const struct weight *weight, struct error *error)
{
    if (!fits(writer, weight)) {
        if ((writer->fd >= 0 && !end_shard(writer, error)) || !begin_shard(writer, error))
            return false;
        if (!fits(writer, weight))
            return FAIL(error, "the name of the tensor %.200s is too long", weight->name);
    }
    buf_add_char(&writer->header, ',');
    buf_add_str(&writer->header, buf_str(&writer->entry));
    json_put_text(&writer->index, weight->name, writer->name);
    XXH3_64bits_update(&writer->hash, writer->entry.ptr, writer->entry.len);
    writer->data_bytes += weight->bytes;
    return true;
}

/* A tmpfs may be larger than the memory that is left, and then writing on would not fail but wake the OOM killer. */
static bool check_room(struct writer *writer, const struct weight *weight, struct error *error)
{
    writer->unchecked_bytes += weight->bytes;
    if (writer->unchecked_bytes < ROOM_CHECK_BYTES)
        return true;
    writer->unchecked_bytes = 0;
    return weight->bytes <= shards_room(writer->folder) ||
           FAIL(error, "%s has no room left for the tensor %.200s", writer->folder, weight->name);
}

static bool fetch_piece(struct writer *writer, const struct source *source, uint64_t at, size_t count,
                        struct error *error)
{
    if (source->device < 0)
        return source_read(source, at, writer->piece, count, error);
    return (writer->gpu || (writer->gpu = gpu_open_runtime(writer->settings, error))) &&
           gpu_download(writer->gpu, source->device, writer->piece, source->data + at, count, error);
}

static bool write_data(struct writer *writer, const struct source *source, struct error *error)
{
    for (uint64_t at = 0, bytes = source->weight->bytes; at < bytes;) {
        size_t most = source->device < 0 ? PIECE_BYTES : GPU_PIECE_BYTES, count = MIN(bytes - at, most);
        if (!caller_still_wants(writer->caller, error) || !fetch_piece(writer, source, at, count, error))
            return false;
        XXH3_64bits_update(&writer->hash, writer->piece, count);
        if (!write_all(writer->fd, (struct str){writer->piece, count}))
            return cannot_write(writer, error);
        at += count;
        writer->caller->sent_bytes += count;
    }
    return true;
}

static bool write_everything(struct writer *writer, struct source *source, struct error *error)
{
    uint64_t total = 0;
    json_open_object(&writer->index, NULL);
    json_open_object(&writer->index, "weight_map");
    for (;;) {
        if (!source_next(source, error))
            return false;
        if (!source->weight)
            break;
        if (!place(writer, source->weight, error) || !check_room(writer, source->weight, error) ||
            !write_data(writer, source, error))
            return false;
        total += source->weight->bytes;
    }
    json_close_object(&writer->index);
    json_open_object(&writer->index, "metadata");
    json_put_int(&writer->index, "total_size", (int64_t)total);
    buf_add_text(&writer->index, "}}\n");
    if (!end_shard(writer, error))
        return false;
    snprintf(writer->name, sizeof writer->name, SAFETENSORS_INDEX);
    return create(writer, error) && finish(writer, buf_str(&writer->index), error);
}

bool shards_write(const char *folder, struct source *source, const struct sender_settings *settings,
                  struct caller *caller, uint64_t *digest, struct error *error)
{
    struct writer writer = {.folder = folder, .settings = settings, .caller = caller, .fd = -1};
    writer.piece = mem_resize(NULL, GPU_PIECE_BYTES);
    XXH3_64bits_reset(&writer.hash);
    bool good = write_everything(&writer, source, error);
    *digest = XXH3_64bits_digest(&writer.hash);
    if (writer.fd >= 0)
        close(writer.fd);
    free(writer.gpu);
    free(writer.piece);
    buf_free(&writer.index);
    buf_free(&writer.header);
    buf_free(&writer.entry);
    return good;
}
