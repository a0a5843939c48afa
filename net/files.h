/* Files and folders. All of these block. */
#pragma once

#include "base/buf.h"

/* Creates the folder and its parents, which only their owner may use. */
bool make_folder(const char *path, struct error *error);

/* Sets errno if it fails. */
bool write_all(int fd, struct str data);

/* Appends the file to `out`. A missing file adds nothing, and is no failure. */
bool read_file(const char *path, struct buf *out, struct error *error);

/* After a crash, the file holds either the old contents or the new. */
bool replace_file(const char *path, struct str contents, struct error *error);
