/* Standard base64, with padding. */
#pragma once

#include "base/buf.h"

void base64_encode(struct str bytes, struct buf *out);

/* False, with `out` partly filled, if `text` is not base64. */
bool base64_decode(struct str text, struct buf *out);
