#include "trace/store/history_file.h"

#include "base/log.h"
#include "net/files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#define SLACK_BYTES (256 * KIB)
#define ENTRY_BYTES 128 /* a little over the size of one update */

/* Sets file->bytes to the length of the sound part, which is where the next update goes. */
static bool load(struct history_file *file, struct history *history, struct error *error)
{
    struct buf bytes = {0};
    history_entries entries = {0};
    size_t sound = 0;
    bool loaded =
        read_file(file->path, &bytes, error) && history_decode(buf_str(&bytes), file->path, &entries, &sound, error);
    if (loaded && sound < bytes.len)
        log_warn("%s is torn or damaged at byte %zu; the history before that is kept", file->path, sound);
    if (loaded) {
        file->bytes = sound;
        history_restore(history, entries.items, entries.count);
    }
    buf_free(&bytes);
    VEC_FREE(&entries);
    return loaded;
}

bool history_file_open(struct history_file *file, const char *state_dir, struct history *history, struct error *error)
{
    *file = (struct history_file){.path = mem_printf("%s/history.msgpack", state_dir), .capacity = history->capacity};
    bool loaded = load(file, history, error);
    file->compact_bytes = history->by_age.count * ENTRY_BYTES;
    return loaded;
}

void history_file_free(struct history_file *file)
{
    free(file->path);
}

static bool compact(struct history_file *file, struct error *error)
{
    struct history latest = {.capacity = file->capacity};
    struct buf bytes = {0};
    bool done = load(file, &latest, error);
    LIST_FOR_EACH (entry, &latest.by_age, struct history_entry, link)
        history_encode(&bytes, entry);
    if ((done = done && replace_file(file->path, buf_str(&bytes), error)))
        file->bytes = file->compact_bytes = bytes.len;
    buf_free(&bytes);
    history_free(&latest);
    return done;
}

bool history_file_append(struct history_file *file, struct str updates, struct error *error)
{
    int fd = open(file->path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (fd >= 0 && lseek(fd, 0, SEEK_END) == 0) /* someone has removed it */
        file->bytes = 0;
    bool written = (fd >= 0 && ftruncate(fd, (off_t)file->bytes) == 0 && write_all(fd, updates)) ||
                   FAIL(error, "cannot write %s: %s", file->path, strerror(errno));
    if (fd >= 0)
        close(fd);
    if (written)
        file->bytes += updates.len;
    return written && (file->bytes <= 2 * file->compact_bytes + SLACK_BYTES || compact(file, error));
}
