#include "sync/order.h"

#include <stdlib.h>

#define MAX_VERSION_BYTES 128

static bool read_version(struct str value, struct sync_order *order, struct error *error)
{
    uint64_t step;
    order->version = str_to_u64(value, &step) ? str_dup(value) : json_string_dup(value);
    struct str version = str_from(order->version);
    bool plain = version.len && version.len <= MAX_VERSION_BYTES && str_trim(version).len == version.len;
    for (size_t i = 0; plain && i < version.len; i++)
        plain = version.ptr[i] >= ' ' && version.ptr[i] <= '~';
    if (!plain)
        return FAIL(error,
                    "the field version must be a whole number, or a string of 1 to %d printable ASCII characters "
                    "with no space at either end, since it goes into a header",
                    MAX_VERSION_BYTES);
    return !str_is(version, "default") ||
           FAIL(error, "the field version cannot be \"default\", which engines report after a restart");
}

static bool check_choice(struct str body, const char *field, const char *only, struct error *error)
{
    struct str value = json_get(body, field);
    return !json_given(value) || json_string_is(value, only) || FAIL(error, "the field %s must be \"%s\"", field, only);
}

bool sync_order_parse(struct str text, struct sync_order *order, struct error *error)
{
    *order = (struct sync_order){0};
    struct str body = json_parse(text, error);
    if (!body.ptr)
        return false;
    if (json_type_of(body) != JSON_OBJECT)
        return FAIL(error, "the body must be a JSON object with the fields version and path");
    for (struct str rest = json_members(body), key, value; json_next(&rest, &key, &value);)
        if (!json_string_is(key, "version") && !json_string_is(key, "method") && !json_string_is(key, "path") &&
            !json_string_is(key, "mode"))
            return FAIL(error, "unknown field %.*s; the fields are version, method, path and mode", STR_ARG(key));
    if (!read_version(json_get(body, "version"), order, error) || !check_choice(body, "method", SYNC_METHOD, error) ||
        !check_choice(body, "mode", SYNC_MODE, error))
        return false;
    order->path = json_string_dup(json_get(body, "path"));
    return (order->path && *order->path) ||
           FAIL(error, "the field path must be a string: where engines find the weights");
}

void sync_order_free(struct sync_order *order)
{
    free(order->version);
    free(order->path);
    *order = (struct sync_order){0};
}
