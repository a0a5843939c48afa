/* Parses the entries of TAILGATE_ENGINES. */
#include "engines/engine_url.h"

#include "base/hash.h"
#include "base/map.h"
#include "base/settings.h"

#include <stdlib.h>

#define SEPARATORS ", \n\r\t"

bool engine_urls_next(struct str *rest, struct str *entry)
{
    if (!rest->len)
        return false;
    size_t start = strspn(rest->ptr, SEPARATORS), end = start + strcspn(rest->ptr + start, SEPARATORS);
    *entry = str_slice(*rest, start, end);
    *rest = str_slice(*rest, end, rest->len);
    return entry->len;
}

static bool read_count(struct str name, struct str value, uint32_t least, uint32_t most, uint32_t *count,
                       struct error *error)
{
    uint64_t number;
    if (!str_to_u64(value, &number) || number < least || number > most)
        return FAIL(error, "%.*s must be a whole number from %u to %u", STR_ARG(name), least, most);
    *count = (uint32_t)number;
    return true;
}

static bool read_option(struct str name, struct str value, struct engine_url *url, struct error *error)
{
    if (str_is(name, "slots"))
        return read_count(name, value, 1, INT32_MAX, &url->slots, error);
    if (str_is(name, "ranks"))
        return read_count(name, value, 1, MAX_RANKS, &url->ranks, error);
    if (str_is(name, "kv_tokens"))
        return read_count(name, value, 1, INT32_MAX, &url->kv_tokens, error);
    if (str_is(name, "gpus"))
        return read_count(name, value, 1, UINT16_MAX, &url->gpus, error);
    if (str_is(name, "dp_rank")) {
        url->has_dp_rank = true;
        return read_count(name, value, 0, UINT16_MAX, &url->dp_rank, error);
    }
    if (str_is(name, "model") || str_is(name, "deployment")) {
        *(str_is(name, "model") ? &url->model : &url->deployment) = value;
        return true;
    }
    if (str_is(name, "pool")) {
        url->pool = value;
        return value.len || FAIL(error, "pool must be the name of a model");
    }
    if (!str_is(name, "kind"))
        return FAIL(error,
                    "unknown option %.*s; the options are kind, slots, ranks, kv_tokens, model, pool, gpus, dp_rank "
                    "and deployment",
                    STR_ARG(name));
    int index = choice_find(engine_kind_name, value);
    if (index < 0) {
        error_set(error, "kind must be %s", engine_kind_name(0));
        for (int i = 1; engine_kind_name(i); i++)
            error_set(error, "%s%s%s", error->text, engine_kind_name(i + 1) ? ", " : " or ", engine_kind_name(i));
        return false;
    }
    url->kind = engine_kind_at(index);
    return true;
}

bool engine_url_parse(struct str entry, struct engine_url *url, struct error *error)
{
    *url = (struct engine_url){0};
    if (!http_url_parse(entry, &url->http, error))
        return false;
    if (!url->http.endpoint.port)
        return FAIL(error, "an engine's port cannot be 0");
    str_skip_end(&url->http.prefix, "/v1"); /* OpenAI base URLs end so. */
    for (struct str rest = url->http.query, name, value; query_next(&rest, &name, &value);)
        if (!read_option(name, value, url, error))
            return false;
    return true;
}

char *engine_url_name(const struct engine_url *url)
{
    struct buf name = {0};
    buf_add_text(&name, "http://");
    endpoint_format(&url->http.endpoint, &name);
    buf_add_str(&name, url->http.prefix);
    buf_text(&name);
    return name.ptr;
}

bool engine_urls_check(const char *list, struct error *error)
{
    struct map seen = {0};
    bool sound = true;
    size_t number = 0;
    for (struct str rest = str_from(list), entry; sound && engine_urls_next(&rest, &entry);) {
        struct engine_url url;
        number++;
        if (!engine_url_parse(entry, &url, error)) {
            sound = FAIL(error, "entry %zu: %s", number, error->text);
            break;
        }
        char *name = engine_url_name(&url);
        uint64_t key = hash_str(str_from(name), 0);
        sound = !map_get(&seen, key) || FAIL(error, "%s is listed twice", name);
        map_put(&seen, key, &seen);
        free(name);
    }
    map_free(&seen);
    return sound;
}
