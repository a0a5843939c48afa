#include "net/files.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

bool make_folder(const char *path, struct error *error)
{
    char *partial = mem_printf("%s/", path);
    bool made = true;
    for (char *slash = partial; made && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        made = mkdir(partial, 0700) == 0 || errno == EEXIST ||
               FAIL(error, "cannot create the folder %s: %s", partial, strerror(errno));
        *slash = '/';
    }
    free(partial);
    return made;
}

bool write_all(int fd, struct str data)
{
    while (data.len) {
        ssize_t count = write(fd, data.ptr, data.len);
        if (count < 0 && errno != EINTR)
            return false;
        data = str_slice(data, count > 0 ? (size_t)count : 0, data.len);
    }
    return true;
}

bool read_file(const char *path, struct buf *out, struct error *error)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return errno == ENOENT || FAIL(error, "cannot open %s: %s", path, strerror(errno));
    ssize_t count;
    while ((count = read(fd, buf_reserve(out, 64 * KIB), 64 * KIB)) > 0)
        out->len += (size_t)count;
    bool whole = count == 0 || FAIL(error, "cannot read %s: %s", path, strerror(errno));
    close(fd);
    return whole;
}

bool replace_file(const char *path, struct str contents, struct error *error)
{
    char *fresh = mem_printf("%s.new", path);
    int fd = open(fresh, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    bool replaced = (fd >= 0 && write_all(fd, contents) && fsync(fd) == 0 && rename(fresh, path) == 0) ||
                    FAIL(error, "cannot write %s: %s", path, strerror(errno));
    if (fd >= 0)
        close(fd);
    if (!replaced)
        unlink(fresh);
    int folder = replaced ? open(dirname(fresh), O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
    if (folder >= 0) {
        fsync(folder);
        close(folder);
    }
    free(fresh);
    return replaced;
}
