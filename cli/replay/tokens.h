/* The tokens that a user supplies to `tailgate replay`: a JSON line for each request that has any. */
#pragma once

#include "sim/offline/input.h"

typedef VEC(uint32_t) id_vec;

struct recording {
    id_vec prompt, output; /* Either may be empty. */
    uint64_t line;
    bool used;
};

/* Fills `recordings`, by the request_key of a turn. It fails if none of them belongs to a request of `input`. */
bool recordings_load(struct map *recordings, const char *path, const struct input *input, struct error *error);
void recordings_free(struct map *recordings);

/* Appends a JSON array's token ids. False if it is anything else. */
bool ids_read(struct str array, id_vec *ids);
