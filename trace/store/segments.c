#include "trace/store/segments.h"

#include "net/files.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define SEGMENTS_IN_BOUND 16

static char *path_of(const struct segments *segments, uint64_t number)
{
    return mem_printf("%s/%08" PRIu64 ".msgpack", segments->folder, number);
}

char *segments_path(const struct segments *segments, size_t index)
{
    return path_of(segments, segments->files.items[index].number);
}

static int by_number(const void *a, const void *b)
{
    uint64_t left = ((const struct segment *)a)->number, right = ((const struct segment *)b)->number;
    return (left > right) - (left < right);
}

bool segments_list(struct segments *segments, const char *state_dir, struct error *error)
{
    *segments = (struct segments){.folder = mem_printf("%s/traces", state_dir), .fd = -1};
    DIR *folder = opendir(segments->folder);
    if (!folder)
        return errno == ENOENT || FAIL(error, "cannot open %s: %s", segments->folder, strerror(errno));
    for (const struct dirent *entry; (entry = readdir(folder));) {
        struct str extension = str_from(entry->d_name), stem;
        struct segment segment;
        struct stat status;
        if (str_next(&extension, '.', &stem) && str_is(extension, "msgpack") && stem.len >= 8 &&
            str_to_u64(stem, &segment.number) && fstatat(dirfd(folder), entry->d_name, &status, 0) == 0) {
            segment.bytes = (uint64_t)status.st_size;
            VEC_ADD(&segments->files, segment);
        }
    }
    closedir(folder);
    if (segments->files.count)
        qsort(segments->files.items, segments->files.count, sizeof(struct segment), by_number);
    return true;
}

static void end_segment(struct segments *segments)
{
    if (segments->fd >= 0)
        close(segments->fd);
    segments->fd = -1;
}

void segments_free(struct segments *segments)
{
    end_segment(segments);
    VEC_FREE(&segments->files);
    free(segments->folder);
}

static struct segment *newest(const struct segments *segments)
{
    return &segments->files.items[segments->files.count - 1];
}

static bool begin_segment(struct segments *segments, struct error *error)
{
    end_segment(segments);
    if (!make_folder(segments->folder, error))
        return false;
    struct segment segment = {.number = segments->files.count ? newest(segments)->number + 1 : 1};
    char *path = path_of(segments, segment.number);
    segments->fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_APPEND | O_CLOEXEC, 0666);
    if (segments->fd >= 0)
        VEC_ADD(&segments->files, segment);
    else
        error_set(error, "cannot create %s: %s", path, strerror(errno));
    free(path);
    return segments->fd >= 0;
}

static void make_room(struct segments *segments, uint64_t wanted, uint64_t max_bytes)
{
    VEC_FOR_EACH (file, &segments->files)
        wanted += file->bytes;
    while (wanted > max_bytes && segments->files.count > 1) {
        char *path = segments_path(segments, 0);
        unlink(path);
        free(path);
        wanted -= segments->files.items[0].bytes;
        VEC_REMOVE(&segments->files, 0);
    }
}

bool segments_append(struct segments *segments, struct str records, uint64_t max_bytes, struct error *error)
{
    struct stat status;
    bool writable = segments->fd >= 0 && fstat(segments->fd, &status) == 0 && status.st_nlink > 0;
    if ((!writable || newest(segments)->bytes >= max_bytes / SEGMENTS_IN_BOUND) && !begin_segment(segments, error))
        return false;
    make_room(segments, records.len, max_bytes);
    if (write_all(segments->fd, records)) {
        newest(segments)->bytes += records.len;
        return true;
    }
    error_set(error, "cannot write in %s: %s", segments->folder, strerror(errno));
    if (ftruncate(segments->fd, (off_t)newest(segments)->bytes) != 0)
        end_segment(segments); /* nothing may follow a torn record */
    return false;
}
