#include "trace/store/history_codec.h"

#include <math.h>
#include <stdlib.h>

static const struct {
    const char *name;
    size_t offset;
} figures[] = {
    {"exact_weight", offsetof(struct lengths, exact_weight)},
    {"exact_sum", offsetof(struct lengths, exact_sum)},
    {"bound_weight", offsetof(struct lengths, bound_weight)},
    {"bound_sum", offsetof(struct lengths, bound_sum)},
};

void history_encode(struct buf *out, const struct history_entry *entry)
{
    struct pack pack = pack_map(out);
    pack_count(&pack, STR("format"), HISTORY_FORMAT);
    pack_count(&pack, STR("prompt"), entry->prompt_hash);
    pack_count(&pack, STR("stamp"), entry->stamp);
    for (size_t i = 0; i < COUNT_OF(figures); i++)
        pack_real(&pack, str_from(figures[i].name),
                  *(const double *)((const char *)&entry->lengths + figures[i].offset));
}

static bool read_count(const msgpack_object *map, const char *key, uint64_t *count)
{
    const msgpack_object *value = unpack_get(map, key);
    if (!value || value->type != MSGPACK_OBJECT_POSITIVE_INTEGER)
        return false;
    *count = value->via.u64;
    return true;
}

static bool read_entry(const msgpack_object *map, struct history_entry *entry)
{
    *entry = (struct history_entry){0};
    for (size_t i = 0; i < COUNT_OF(figures); i++) {
        double figure = unpack_number(unpack_get(map, figures[i].name));
        if (!isfinite(figure) || figure < 0)
            return false;
        *(double *)((char *)&entry->lengths + figures[i].offset) = figure;
    }
    return read_count(map, "prompt", &entry->prompt_hash) && read_count(map, "stamp", &entry->stamp);
}

bool history_decode(struct str bytes, const char *what, history_entries *entries, size_t *used, struct error *error)
{
    msgpack_zone zone;
    if (!msgpack_zone_init(&zone, 2 * KIB))
        abort();
    bool known = true;
    size_t sound = 0;
    msgpack_object map;
    struct history_entry entry;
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

void history_adopt(struct history *history, history_entries *entries)
{
    history_restore(history, entries->items, entries->count);
    VEC_FREE(entries);
}
