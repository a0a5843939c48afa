#include "trace/names.h"

#include "base/hash.h"

struct str name_shorten(struct str name, size_t bytes)
{
    if (name.len <= bytes)
        return name;
    while (bytes && (name.ptr[bytes] & 0xc0) == 0x80)
        bytes--;
    return str_slice(name, 0, bytes);
}

void names_free(struct names *names)
{
    VEC_FOR_EACH (name, &names->list)
        buf_free(&(*name)->text);
    VEC_FREE(&names->list);
    map_free_with_values(&names->by_hash);
}

const struct name *names_add(struct names *names, struct str text, size_t limit)
{
    text = text.ptr ? text : STR("(no replica)");
    uint64_t hash = hash_str(text, 0);
    struct name *name = map_get(&names->by_hash, hash);
    if (name)
        return name;
    size_t count = names->list.count;
    if (count > limit)
        return names->list.items[limit];
    name = mem_zalloc(sizeof *name);
    name->index = (uint32_t)count;
    buf_add_str(&name->text, count == limit ? STR("(all others)") : name_shorten(text, NAME_BYTES_KEPT));
    VEC_ADD(&names->list, name);
    map_put(&names->by_hash, hash, name);
    return name;
}
