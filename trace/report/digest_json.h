/* Writes the data of the page, and the parts of wave and sync records that it shows. */
#pragma once

#include "trace/report/digest.h"

void digest_write(const struct digest *digest, struct buf *out);
void digest_write_summary(const msgpack_object *fields, struct buf *out);
void digest_write_sync(const msgpack_object *fields, struct buf *out);
