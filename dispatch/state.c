#include "dispatch/state.h"

#include "engines/worker_key.h"

#include <sys/random.h>
#include <unistd.h>

static void format_hex(uint64_t value, char *digits)
{
    for (int i = 15; i >= 0; i--, value >>= 4)
        digits[i] = "0123456789abcdef"[value & 15];
    digits[16] = '\0';
}

void daemon_name_instance(struct daemon *daemon)
{
    uint64_t random = daemon->started_ns;
    if (getrandom(&random, sizeof random, 0) != sizeof random)
        random ^= (uint64_t)getpid() << 40;
    format_hex(random, daemon->instance);
}

void daemon_new_id(struct daemon *daemon, char id[CALL_ID_BYTES])
{
    memcpy(id, daemon->instance, 16);
    format_hex(++daemon->last_id, id + 16);
}

bool daemon_refuses_work(const struct daemon *daemon, struct http_exchange *exchange)
{
    if (daemon->stage != SERVING)
        http_reply_error(exchange, 503, "shutting_down", "tailgate is shutting down");
    return daemon->stage != SERVING;
}

void daemon_put_headers(const struct daemon *daemon, const struct engine *engine, const struct http_message *request,
                        bool (*is_ours)(struct str name), struct buf *lines)
{
    static const char *const keys[] = {"Authorization", "X-Api-Key"};
    buf_add_str(lines, engine_headers(engine));
    http_copy_headers(request, is_ours, lines);
    bool passes_key = !daemon->options.token && !daemon->options.fleet.engine_token && !engine->key;
    for (size_t i = 0; i < COUNT_OF(keys) && passes_key; i++) {
        struct str key = http_header(request, keys[i]);
        if (key.ptr)
            http_add_header(lines, str_from(keys[i]), key);
    }
}
