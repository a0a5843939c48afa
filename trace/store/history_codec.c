#include "trace/store/history_codec.h"

#include <math.h>
#include <stdlib.h>

void history_encode(struct buf *out, const struct history_entry *entry)
{
    struct pack pack = pack_map(out);
    pack_count(&pack, STR("format"), HISTORY_FORMAT);
    pack_count(&pack, STR("prompt"), entry->prompt_hash);
    pack_count(&pack, STR("stamp"), entry->stamp);
    pack_real(&pack, STR("exact_weight"), entry->lengths.exact_weight);
    pack_real(&pack, STR("exact_sum"), entry->lengths.exact_sum);
    pack_real(&pack, STR("bound_weight"), entry->lengths.bound_weight);
    pack_real(&pack, STR("bound_sum"), entry->lengths.bound_sum);
}

static bool read_count(const msgpack_object *map, const char *key, uint64_t *count)
{
    const msgpack_object *value = unpack_get(map, key);
    if (!value || value->type != MSGPACK_OBJECT_POSITIVE_INTEGER)
        return false;
    *count = value->via.u64;
    return true;
}

static bool read_figure(const msgpack_object *map, const char *key, double *figure)
{
    *figure = unpack_number(unpack_get(map, key));
    return isfinite(*figure) && *figure >= 0;
}

static bool read_entry(const msgpack_object *map, struct history_entry *entry)
{
    struct lengths *lengths = &entry->lengths;
    return read_count(map, "prompt", &entry->prompt_hash) && read_count(map, "stamp", &entry->stamp) &&
           read_figure(map, "exact_weight", &lengths->exact_weight) &&
           read_figure(map, "exact_sum", &lengths->exact_sum) &&
           read_figure(map, "bound_weight", &lengths->bound_weight) &&
           read_figure(map, "bound_sum", &lengths->bound_sum);
}

bool history_decode(struct str bytes, const char *what, history_entries *entries, size_t *used, struct error *error)
{
    msgpack_zone zone;
    if (!msgpack_zone_init(&zone, 2 * KIB))
        abort();
    bool known = true;
    size_t sound = 0;
    msgpack_object map;
    struct history_entry entry = {0};
    for (struct str rest = bytes; unpack_next(&rest, &zone, &map) == UNPACK_OK; msgpack_zone_clear(&zone)) {
        known = store_check_format(what, unpack_number(unpack_get(&map, "format")), HISTORY_FORMAT, error);
        if (!known || !read_entry(&map, &entry))
            break;
        VEC_ADD(entries, entry);
        sound = bytes.len - rest.len;
    }
    msgpack_zone_destroy(&zone);
    if (used)
        *used = sound;
    return known;
}
