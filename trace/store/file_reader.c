/* Reads records from the files of a state folder, or from one file, and finds its way past damage. */
#include "trace/store/backend.h"
#include "trace/store/segments.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define READ_BYTES (256 * KIB)
#define MAX_RECORD_BYTES (16 * MIB)

struct file_reader {
    struct reader reader;
    struct segments segments;
    size_t next_segment;
    char *path;
    int fd;
    uint64_t bytes_left; /* the rest of what the file held when it was listed */
    bool lost;           /* It is passing over damage. */
    struct buf window;
    size_t used;
    msgpack_zone zone;
};

static void close_file(struct file_reader *r)
{
    if (r->fd >= 0)
        close(r->fd);
    r->fd = -1;
    r->window.len = r->used = 0;
    r->lost = false;
}

/* Leaves fd at -1 for a segment that retention has removed meanwhile. */
static bool open_next_segment(struct file_reader *r, struct error *error)
{
    free(r->path);
    r->path = segments_path(&r->segments, r->next_segment);
    r->bytes_left = r->segments.files.items[r->next_segment++].bytes;
    r->fd = open(r->path, O_RDONLY | O_CLOEXEC);
    return r->fd >= 0 || errno == ENOENT || FAIL(error, "cannot open %s: %s", r->path, strerror(errno));
}

static bool read_more(struct file_reader *r, struct error *error)
{
    buf_drop_front(&r->window, r->used);
    r->used = 0;
    size_t room = MIN(READ_BYTES, r->bytes_left);
    ssize_t count = read(r->fd, buf_reserve(&r->window, room), room);
    if (count < 0)
        return FAIL(error, "cannot read %s: %s", r->path, strerror(errno));
    r->window.len += (size_t)count;
    r->bytes_left = count ? r->bytes_left - (uint64_t)count : 0;
    return true;
}

/* Every record is a map whose first key is "format", which is how the next one is found after damage. */
static void skip_damage(struct file_reader *r)
{
    static const char first_key[] = "\xa6"
                                    "format";
    const size_t key_bytes = sizeof first_key - 1, map_bytes = 3;
    r->reader.damaged += !r->lost;
    r->lost = true;
    size_t from = MIN(r->used + map_bytes + 1, r->window.len);
    const char *found = memmem(r->window.ptr + from, r->window.len - from, first_key, key_bytes);
    if (found)
        r->used = (size_t)(found - r->window.ptr) - map_bytes;
    else
        r->used = MAX(r->used + 1, r->window.len - MIN(r->window.len, key_bytes + map_bytes));
}

static enum read_result next_record(struct reader *reader, struct record *record, struct error *error)
{
    struct file_reader *r = CONTAINER_OF(reader, struct file_reader, reader);
    for (;;) {
        if (r->fd < 0) {
            if (r->next_segment == r->segments.files.count)
                return READ_END;
            if (!open_next_segment(r, error))
                return READ_FAILED;
            continue;
        }
        struct str unread = str_slice(buf_str(&r->window), r->used, r->window.len), rest = unread;
        msgpack_zone_clear(&r->zone);
        enum unpack_result result = unpack_next(&rest, &r->zone, &record->fields);
        double format = result == UNPACK_OK ? field_number(&record->fields, "format") : NAN;
        if (!isnan(format)) {
            record->bytes = str_slice(unread, 0, unread.len - rest.len);
            r->used += record->bytes.len;
            r->lost = false;
            return store_check_format(r->path, format, TRACE_FORMAT, error) ? READ_RECORD : READ_FAILED;
        }
        if (result == UNPACK_SHORT && r->bytes_left && unread.len < MAX_RECORD_BYTES) {
            if (!read_more(r, error))
                return READ_FAILED;
        } else if (unread.len) {
            skip_damage(r);
        } else {
            close_file(r);
        }
    }
}

static void close_reader(struct reader *reader)
{
    struct file_reader *r = CONTAINER_OF(reader, struct file_reader, reader);
    close_file(r);
    segments_free(&r->segments);
    msgpack_zone_destroy(&r->zone);
    buf_free(&r->window);
    free(r->path);
    free(r);
}

static struct file_reader *reader_new(void)
{
    struct file_reader *r = mem_zalloc(sizeof *r);
    *r = (struct file_reader){.reader = {next_record, close_reader, 0}, .segments.fd = -1, .fd = -1};
    if (!msgpack_zone_init(&r->zone, MSGPACK_ZONE_CHUNK_SIZE))
        abort();
    return r;
}

struct reader *reader_open_file(const char *path, struct error *error)
{
    struct file_reader *r = reader_new();
    r->path = mem_strdup(path);
    r->bytes_left = UINT64_MAX;
    r->fd = open(path, O_RDONLY | O_CLOEXEC);
    if (r->fd >= 0)
        return &r->reader;
    error_set(error, "cannot open %s: %s", path, strerror(errno));
    close_reader(&r->reader);
    return NULL;
}

/* One daemon writes a whole segment, so its first record speaks for it. */
static bool check_formats(const struct segments *segments, struct error *error)
{
    bool readable = true;
    for (size_t i = 0; readable && i < segments->files.count; i++) {
        char *path = segments_path(segments, i);
        struct record record;
        struct reader *reader = reader_open_file(path, error);
        readable = !reader || reader_next(reader, &record, error) != READ_FAILED;
        reader_close(reader);
        free(path);
    }
    return readable;
}

struct reader *file_reader_open(const char *state_dir, struct error *error)
{
    struct stat status;
    if (stat(state_dir, &status) != 0) {
        error_set(error, "cannot open the state folder %s: %s", state_dir, strerror(errno));
        return NULL;
    }
    struct file_reader *r = reader_new();
    if (segments_list(&r->segments, state_dir, error) && check_formats(&r->segments, error))
        return &r->reader;
    close_reader(&r->reader);
    return NULL;
}
