#include "engines/worker_key.h"

#include <ctype.h>

bool worker_key_is_valid(struct str key)
{
    for (size_t i = 0; i < key.len; i++)
        if (key.ptr[i] <= ' ' || key.ptr[i] > '~' || key.ptr[i] == '"' || key.ptr[i] == '\\')
            return false;
    return key.len <= MAX_WORKER_KEY_BYTES;
}

void worker_key_set(struct engine *engine, const char *key)
{
    if (str_equal(str_from(engine->key), str_from(key)))
        return;
    mem_replace(&engine->key, key);
    buf_free(&engine->keyed_headers);
    if (key)
        fleet_put_headers(&(struct fleet_options){.engine_token = key}, &engine->keyed_headers);
    engine->prober.described = false; /* The key decides which of its routes are open. */
}

/* SGLang's /server_info gives its flags, and the keys among them. */
static bool follows_key_name(struct str before)
{
    if (!str_skip_end(&before, "\""))
        return false;
    str_skip_end(&before, " ");
    return str_skip_end(&before, "api_key\":");
}

void worker_key_hide(const struct engine *engine, int status, struct buf *body)
{
    if (!engine->key || !body->len)
        return;
    size_t length = strlen(engine->key);
    char *end = body->ptr + body->len;
    for (char *at = body->ptr; (at = memmem(at, (size_t)(end - at), engine->key, length)); at += length) {
        bool within_word = (at > body->ptr && isalnum((unsigned char)at[-1])) ||
                           (at + length < end && isalnum((unsigned char)at[length]));
        if (status >= 400 ? !within_word : follows_key_name((struct str){body->ptr, (size_t)(at - body->ptr)}))
            memset(at, '*', length);
    }
}
