#include "trace/export/fields.h"

#include "base/hash.h"

#include <stdlib.h>

bool field_is_true(const msgpack_object *map, const char *key)
{
    const msgpack_object *value = unpack_get(map, key);
    return value && value->type == MSGPACK_OBJECT_BOOLEAN && value->via.boolean;
}

msgpack_object_array field_array(const msgpack_object *map, const char *key)
{
    const msgpack_object *value = unpack_get(map, key);
    return value && value->type == MSGPACK_OBJECT_ARRAY ? value->via.array : (msgpack_object_array){0};
}

bool texts_include(msgpack_object_array texts, const char *text)
{
    for (uint32_t i = 0; i < texts.size; i++)
        if (str_is(unpack_str(&texts.ptr[i]), text))
            return true;
    return false;
}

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
    for (size_t i = 0; i < names_count(names); i++) {
        buf_free(&names_at(names, i)->text);
        free(names_at(names, i));
    }
    buf_free(&names->list);
    map_free(&names->by_hash);
}

const struct name *names_add(struct names *names, struct str text, size_t limit)
{
    uint64_t hash = hash_str(text, 0);
    struct name *name = map_get(&names->by_hash, hash);
    if (name)
        return name;
    size_t count = names_count(names);
    if (count > limit)
        return names_at(names, limit);
    name = mem_zalloc(sizeof *name);
    name->index = (uint32_t)count;
    buf_add_str(&name->text, count == limit ? STR("(all others)") : name_shorten(text, NAME_BYTES_KEPT));
    buf_add(&names->list, &name, sizeof(struct name *));
    map_put(&names->by_hash, hash, name);
    return name;
}
