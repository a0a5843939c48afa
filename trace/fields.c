#include "trace/fields.h"

#include "base/settings.h"

int record_kind_of(const struct record *record)
{
    return choice_find(record_kind_name, field_str(&record->fields, "kind"));
}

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
