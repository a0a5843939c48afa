/* Writes the report as one HTML page that needs no other file. */
#pragma once

#include "trace/report/digest.h"

void report_write_page(const struct digest *digest, struct buf *out);
