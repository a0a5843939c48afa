#include "dispatch/response_homes.h"

#include "base/hash.h"

#include <stdlib.h>

void response_homes_add(struct response_homes *homes, struct str id, uint32_t replica, uint64_t chain)
{
    if (!homes->ring)
        homes->ring = mem_zalloc(RESPONSES_REMEMBERED * sizeof *homes->ring);
    struct response_home *home = &homes->ring[homes->next++ % RESPONSES_REMEMBERED];
    if (map_get(&homes->by_key, home->key) == home) /* Its id may have been used again since. */
        map_remove(&homes->by_key, home->key);
    *home = (struct response_home){hash_str(id, 0), chain, replica};
    map_put(&homes->by_key, home->key, home);
}

const struct response_home *response_homes_find(const struct response_homes *homes, struct str id)
{
    return map_get(&homes->by_key, hash_str(id, 0));
}

void response_homes_free(struct response_homes *homes)
{
    free(homes->ring);
    map_free(&homes->by_key);
}
