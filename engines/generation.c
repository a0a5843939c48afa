#include "engines/generation.h"

const struct generation_api generation_generic = {0};

bool generation_header_is_ours(struct str name)
{
    return str_starts_nocase(name, "x-tailgate-") || str_is_nocase(name, "content-type") ||
           str_is_nocase(name, "accept-encoding") || str_is_nocase(name, "authorization") ||
           str_is_nocase(name, "x-data-parallel-rank");
}
