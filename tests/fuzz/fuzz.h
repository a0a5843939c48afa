/* What the fuzzers share. Each checks more than the absence of a crash where it has something to compare with. */
#pragma once

#include "base/buf.h"
#include "net/files.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Splits off the first byte, which chooses how the rest is fed. */
static inline unsigned take_choice(const uint8_t *data, size_t size, struct str *rest)
{
    *rest = size ? (struct str){(const char *)data + 1, size - 1} : STR("");
    return size ? data[0] : 0;
}

/* The path of a file in memory that holds `contents`, until the next call. */
static inline const char *as_file(struct str contents)
{
    static int fd = -1;
    static char path[64];
    if (fd >= 0)
        close(fd);
    fd = memfd_create("input", 0);
    bool written = write_all(fd, contents);
    assert(written);
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return path;
}
