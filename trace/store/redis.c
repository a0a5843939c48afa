#include "trace/store/redis.h"

#include <stdlib.h>

char *redis_key(const struct store_options *options, const char *name)
{
    return mem_printf("tailgate:%s:%s", options->run, name);
}

void redis_format(struct buf *out, size_t count, const struct str *words)
{
    const char *texts[count];
    size_t lengths[count];
    for (size_t i = 0; i < count; i++)
        texts[i] = words[i].ptr, lengths[i] = words[i].len;
    char *command;
    long long length = redisFormatCommandArgv(&command, (int)count, texts, lengths);
    if (length < 0)
        abort(); /* Memory has run out. */
    buf_add(out, command, (size_t)length);
    redisFreeCommand(command);
}

bool redis_greeting(const struct store_options *options, int step, struct buf *command)
{
    const struct redis_url *url = &options->redis;
    command->len = 0;
    if ((*url->user || *url->password) && step-- == 0) {
        if (*url->user)
            REDIS_COMMAND(command, STR("AUTH"), str_from(url->user), str_from(url->password));
        else
            REDIS_COMMAND(command, STR("AUTH"), str_from(url->password));
    } else if (url->database && step-- == 0) {
        char number[16];
        snprintf(number, sizeof number, "%u", url->database);
        REDIS_COMMAND(command, STR("SELECT"), str_from(number));
    } else if (step == 0) {
        char *key = redis_key(options, "format");
        REDIS_COMMAND(command, STR("GET"), str_from(key));
        free(key);
    }
    return command->len > 0;
}

bool redis_check_greeting(const struct store_options *options, const redisReply *reply, struct error *error)
{
    if (reply->type == REDIS_REPLY_ERROR)
        return FAIL(error, "%s", reply->str);
    double format;
    if (!str_to_double(redis_str(reply), &format))
        return true;
    char *keys = redis_key(options, "*");
    bool known = store_check_format(keys, format, TRACE_FORMAT, error);
    free(keys);
    return known;
}

bool redis_is_unfit(const redisReply *reply)
{
    static const char *const codes[] = {"READONLY ", "MASTERDOWN ", "LOADING ", "NOREPLICAS ", "CLUSTERDOWN ", "BUSY "};
    for (size_t i = 0; reply->type == REDIS_REPLY_ERROR && i < COUNT_OF(codes); i++)
        if (str_starts(str_from(reply->str), codes[i]))
            return true;
    return false;
}

void redis_explain(const struct redis_url *url, const char *problem, struct error *error)
{
    struct buf where = {0};
    if (*url->socket_path)
        buf_add_text(&where, url->socket_path);
    else
        endpoint_format(&url->endpoint, &where);
    error_set(error, "Redis at %s: %s", buf_text(&where), problem);
    buf_free(&where);
}
