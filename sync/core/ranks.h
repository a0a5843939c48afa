/* Who has which rank in a collective. No I/O. */
#pragma once

#include "engines/topology.h"

struct rank_holder {
    const char *url;
    struct topology topology;
    int64_t rank_offset; /* the result */
};

/*
 * Gives each GPU of the holders one rank, with no gap, from 1 if the sender is counted and otherwise from 0. The
 * result does not depend on the order of `holders`, which are sorted. Returns the world size, or 0.
 */
uint32_t ranks_lay_out(struct rank_holder **holders, size_t count, bool counts_sender, struct error *error);
