#include "sync/sender/spool.h"

#include "base/hash.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define UNFINISHED "unfinished"

/* Visits the files of a copy, which has no folders. Returns their size. */
static uint64_t visit_copy(const struct spool *spool, const char *name, bool remove)
{
    uint64_t bytes = 0;
    int fd = openat(spool->lock_fd, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    DIR *folder = fd >= 0 ? fdopendir(fd) : NULL;
    if (!folder)
        return 0;
    struct stat status;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        if (fstatat(fd, entry->d_name, &status, AT_SYMLINK_NOFOLLOW) == 0 && S_ISREG(status.st_mode))
            bytes += (uint64_t)status.st_size;
        if (remove)
            unlinkat(fd, entry->d_name, 0);
    }
    closedir(folder);
    if (remove)
        unlinkat(spool->lock_fd, name, AT_REMOVEDIR);
    return bytes;
}

/* Removes every copy whose name does not begin with `kept` (all, for NULL), and returns the size of the others. */
static uint64_t sweep(const struct spool *spool, const char *kept)
{
    uint64_t bytes = 0;
    DIR *home = opendir(spool->home);
    for (const struct dirent *entry; home && (entry = readdir(home));) {
        bool keep = kept && str_starts(str_from(entry->d_name), kept);
        if (entry->d_name[0] != '.')
            bytes += visit_copy(spool, entry->d_name, !keep) * keep;
    }
    if (home)
        closedir(home);
    return bytes;
}

/* What the names of a version's copies begin with, for free(). */
static char *version_prefix(const char *version)
{
    char *prefix = mem_printf("v%.128s@", version);
    for (char *c = prefix; c[1]; c++)
        if (!(isascii(*c) && isalnum((unsigned char)*c)) && *c != '.' && *c != '-')
            *c = '_';
    return prefix;
}

static char *home_path(const struct sender_settings *settings, struct error *error)
{
    const char *root = settings->spool_dir ? settings->spool_dir : SPOOL_DEFAULT;
    char host[HOST_NAME_MAX + 1] = "", resolved[PATH_MAX];
    if ((mkdir(root, 0777) && errno != EEXIST) || !realpath(root, resolved)) {
        error_set(error, "cannot use the spool %s: %s; TAILGATE_SPOOL_DIR says where it is", root, strerror(errno));
        return NULL;
    }
    gethostname(host, sizeof host - 1);
    uint64_t key = hash_str(str_from(settings->url), hash_str(str_from(host), geteuid()));
    return mem_printf("%s/tailgate-%016" PRIx64, resolved, key);
}

static bool lock_home(struct spool *spool, const struct sender_settings *settings, struct error *error)
{
    char *home = home_path(settings, error);
    if (!home)
        return false;
    struct stat status;
    int fd = mkdir(home, 0755) && errno != EEXIST ? -1 : open(home, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0 || fstat(fd, &status))
        error_set(error, "cannot use %s: %s; TAILGATE_SPOOL_DIR says where the spool is", home, strerror(errno));
    else if (!settings->spool_dir && status.st_uid != geteuid()) /* anyone can create a folder in the default spool */
        error_set(error, "%s belongs to another user", home);
    else if (flock(fd, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK) /* some network file systems have no locks */
        error_set(error, "another push to this daemon is using %s", home);
    else
        *spool = (struct spool){.home = home, .lock_fd = fd};
    if (spool->home)
        return true;
    if (fd >= 0)
        close(fd);
    free(home);
    return false;
}

/* The copy in use goes early only if that makes the difference. An iterator is taken to be as large as that copy. */
static bool make_room(const struct spool *spool, const struct source *source, const char *current_version,
                      struct error *error)
{
    char *current = version_prefix(current_version);
    uint64_t in_use = sweep(spool, current), room = shards_room(spool->home);
    uint64_t needed = source->listed ? source->listed->bytes : in_use;
    free(current);
    if (needed > room && needed - room > in_use)
        return FAIL(
            error, "the weights take %.1f MiB, and %s has room for %.1f MiB; TAILGATE_SPOOL_DIR can name another place",
            (double)needed / MIB, spool->home, (double)(room + in_use) / MIB);
    if (needed + needed / 64 > room) /* The headers take room too. */
        sweep(spool, NULL);
    return true;
}

static bool publish(struct spool *spool, const char *unfinished, const char *version, uint64_t digest,
                    struct error *error)
{
    char *prefix = version_prefix(version);
    spool->copy = mem_printf("%s/%s%016" PRIx64, spool->home, prefix, digest);
    free(prefix);
    /* A copy that is already there stays, since the daemon would take new files for other weights. */
    spool->existed = access(spool->copy, F_OK) == 0;
    return spool->existed || rename(unfinished, spool->copy) == 0 ||
           FAIL(error, "cannot create %s: %s", spool->copy, strerror(errno));
}

bool spool_fill(struct spool *spool, struct source *source, struct session *session, const char *current_version,
                struct error *error)
{
    if (!lock_home(spool, session->settings, error) || !make_room(spool, source, current_version, error))
        return false;
    caller_set_phase(&session->caller, "copy");
    char *unfinished = mem_printf("%s/" UNFINISHED, spool->home);
    uint64_t digest;
    bool good = (mkdir(unfinished, 0755) == 0 || FAIL(error, "cannot create %s: %s", unfinished, strerror(errno))) &&
                shards_write(unfinished, source, session->settings, &session->caller, &digest, error) &&
                publish(spool, unfinished, session->push->version, digest, error);
    visit_copy(spool, UNFINISHED, true);
    free(unfinished);
    return good;
}

void spool_close(struct spool *spool, const struct session *session)
{
    if (!spool->home)
        return;
    const char *name = spool->copy ? strrchr(spool->copy, '/') + 1 : NULL;
    if (name && session_ended_as(session, "committed"))
        sweep(spool, name);
    else if (name && !spool->existed && (!session->began || session_ended_as(session, "aborted")))
        visit_copy(spool, name, true);
    rmdir(spool->home);             /* This fails, harmlessly, unless it is empty. */
    flock(spool->lock_fd, LOCK_UN); /* a child that the trainer has forked meanwhile would hold it */
    close(spool->lock_fd);
    free(spool->home);
    free(spool->copy);
    *spool = (struct spool){0};
}
