/*
 * llama-server cannot be told a path: a router loads whatever lies at the one that it started with, `served`. On this
 * host, `served` is made a link to the new GGUF file. On another, the trainer has to put the file there.
 */
#include "engines/llama/llama.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_REPLACED 100000

/* A folder stands for the file in it that has the served name. The caller frees the result. */
static char *source_of(const char *path, const char *served)
{
    struct stat status;
    const char *slash = strrchr(served, '/');
    if (stat(path, &status) == 0 && S_ISDIR(status.st_mode))
        return mem_printf("%s/%s", path, slash ? slash + 1 : served);
    return mem_strdup(path);
}

static bool same_file(const char *a, const char *b)
{
    struct stat left, right;
    return stat(a, &left) == 0 && stat(b, &right) == 0 && left.st_dev == right.st_dev && left.st_ino == right.st_ino;
}

static bool check_gguf(const char *path, struct error *error)
{
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0)
        return FAIL(error, "cannot open %s: %s", path, strerror(errno));
    char magic[4];
    bool is_gguf = read(fd, magic, sizeof magic) == sizeof magic && memcmp(magic, "GGUF", sizeof magic) == 0;
    close(fd);
    return is_gguf || FAIL(error, "%s is not a GGUF file", path);
}

static bool check_replaceable(const char *served, struct error *error)
{
    if (served[0] != '/')
        return FAIL(error, "llama-server's --models-dir must be an absolute path, or `path` must be %s", served);
    char *copy = mem_strdup(served);
    bool writable = access(dirname(copy), W_OK) == 0 || FAIL(error, "cannot replace %s: %s", served, strerror(errno));
    free(copy);
    return writable;
}

/* True where the trainer has put the file in place itself, at a path that this process may not be able to see. */
static bool is_in_place(const char *path, const char *served)
{
    return strcmp(path, served) == 0;
}

bool llama_check_file(const struct step_files *files, struct error *error)
{
    const char *path = files->path, *served = files->model_file;
    if (is_in_place(path, served) && (!files->is_local || access(served, F_OK) != 0))
        return true;
    if (!files->is_local)
        return FAIL(error, "llama-server is on another host: rename the new file to %s there, and give that as `path`",
                    served);
    char *source = source_of(path, served);
    bool usable = check_gguf(source, error) && (same_file(source, served) || check_replaceable(served, error));
    free(source);
    return usable;
}

/* A plain file at `served` is kept beside it, under a name that ends in .replaced. */
static bool keep_plain_file(const char *served)
{
    struct stat status;
    if (lstat(served, &status) != 0 || S_ISLNK(status.st_mode))
        return true;
    for (int number = 1; number < MAX_REPLACED; number++) {
        char *kept = mem_printf("%s.%d.replaced", served, number);
        bool free_name = access(kept, F_OK) != 0, moved = free_name && rename(served, kept) == 0;
        free(kept);
        if (free_name)
            return moved;
    }
    return false;
}

bool llama_install_file(const struct step_files *files, struct error *error)
{
    const char *path = files->path, *served = files->model_file;
    if (!files->is_local)
        return true;
    char *source = source_of(path, served), *fresh = mem_printf("%s.%d.link", served, (int)getpid());
    bool installed = is_in_place(path, served) || same_file(source, served);
    if (!installed) {
        char *absolute = realpath(source, NULL);
        installed = absolute && symlink(absolute, fresh) == 0;
        if (installed && !(installed = keep_plain_file(served) && rename(fresh, served) == 0)) {
            int cause = errno;
            unlink(fresh);
            errno = cause;
        }
        if (!installed)
            error_set(error, "cannot link %s to %s: %s", served, source, strerror(errno));
        free(absolute);
    }
    free(source);
    free(fresh);
    return installed;
}
