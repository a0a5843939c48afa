/* A checkpoint is one real file, whose length is its version. In some runs only the engines see it. */
#include "tests/faults/checkpoints.h"

#include <stdio.h>
#include <unistd.h>

const char *checkpoint_path(void)
{
    static char path[256];
    snprintf(path, sizeof path, "%s/%s%d", world.folder, world.setup.hides_folder ? "hidden/" : "",
             world.setup.one_folder ? 0 : world.trained);
    return path;
}

void checkpoint_write(int version)
{
    world.trained = version;
    if (world.setup.means != BY_NCCL && !world.setup.hides_folder && truncate(checkpoint_path(), version) != 0)
        violation("cannot write %s", checkpoint_path());
}

int checkpoint_read(struct str path)
{
    const char *slash = memrchr(path.ptr, '/', path.len);
    return world.setup.one_folder ? world.trained
                                  : version_number(str_slice(path, (size_t)(slash - path.ptr) + 1, path.len - 1));
}
