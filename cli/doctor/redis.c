/* Opens the run's traces as a reader would, and then reads the server's INFO. */
#include "trace/store/redis.h"
#include "cli/doctor/checks.h"
#include "trace/store/reader.h"

#define TIMEOUT_SECONDS 10

/* The value on the line "name:value" of INFO's reply. */
static struct str info_field(struct str info, const char *name)
{
    for (struct str line; str_next(&info, '\n', &line);)
        if (str_skip(&line, name) && str_skip(&line, ":"))
            return str_trim(line);
    return STR_NONE;
}

/* Returns NULL if anything fails, as it does for a user who may not run INFO. */
static redisReply *ask_info(const struct store_options *store)
{
    const struct redis_url *url = &store->redis;
    struct timeval timeout = {TIMEOUT_SECONDS, 0};
    redisContext *context = *url->socket_path
                                ? redisConnectUnixWithTimeout(url->socket_path, timeout)
                                : redisConnectWithTimeout(url->endpoint.host, url->endpoint.port, timeout);
    if (!context)
        return NULL;
    void *reply = NULL;
    if (!context->err && redisSetTimeout(context, timeout) == REDIS_OK) {
        struct buf command = {0};
        for (int step = 0; redis_greeting(store, step, &command); step++)
            if (redisAppendFormattedCommand(context, command.ptr, command.len) == REDIS_OK &&
                redisGetReply(context, &reply) == REDIS_OK)
                freeReplyObject(reply);
        buf_free(&command);
        reply = redisCommand(context, "INFO");
    }
    redisFree(context);
    return reply;
}

static const char *fix_for(const char *problem)
{
    static const struct {
        const char *sign, *fix;
    } fixes[] = {
        {"NOAUTH", "give the password: TAILGATE_REDIS_URL=redis://:PASSWORD@host:port"},
        {"WRONGPASS", "correct the user and password in TAILGATE_REDIS_URL, and percent-encode any @, / or ? in them"},
        {"NOPERM", "let this user read and write the keys tailgate:*"},
        {"unknown command", "use Redis 5 or later, or Valkey"},
        {"MOVED", "use a single server, not a cluster"},
        {"CLUSTERDOWN", "use a single server, not a cluster"},
        {"WRONGTYPE", "choose another TAILGATE_RUN"},
        {"format", "choose another TAILGATE_RUN"},
    };
    for (size_t i = 0; i < COUNT_OF(fixes); i++)
        if (strstr(problem, fixes[i].sign))
            return fixes[i].fix;
    return "correct TAILGATE_REDIS_URL, or unset it to keep traces in files";
}

void doctor_check_redis(struct findings *findings, const struct store_options *store)
{
    if (!store->redis.given) {
        findings_add(findings, FINDING_OK, NULL, "not in use: traces and history go to the state folder");
        return;
    }
    struct error error;
    struct reader *reader = reader_open(store, &error);
    if (!reader) {
        findings_add(findings, FINDING_FAIL, fix_for(error.text), "%s", error.text);
        return;
    }
    reader_close(reader);

    redisReply *reply = ask_info(store);
    struct str info = reply ? redis_str(reply) : STR_NONE, release = info_field(info, "redis_version");
    redis_explain(&store->redis, "its traces can be read", &error);
    findings_add(findings, FINDING_OK, NULL, "%s%s%.*s", error.text, release.ptr ? "; release " : "", STR_ARG(release));
    if (str_is(info_field(info, "role"), "slave"))
        findings_add(findings, FINDING_FAIL, "point TAILGATE_REDIS_URL at the primary", "it is a replica");
    if (str_is(info_field(info, "cluster_enabled"), "1"))
        findings_add(findings, FINDING_FAIL, fix_for("MOVED"), "it is part of a cluster");
    if (str_is(info_field(info, "rdb_last_bgsave_status"), "err"))
        findings_add(findings, FINDING_WARN, "give it disk space, or start it with --save ''",
                     "its last snapshot failed, and by default it then refuses writes");
    uint64_t most = 0, used = 0;
    str_to_u64(info_field(info, "maxmemory"), &most);
    str_to_u64(info_field(info, "used_memory"), &used);
    if (most && str_starts(info_field(info, "maxmemory_policy"), "allkeys"))
        findings_add(findings, FINDING_WARN, "start it with --maxmemory-policy noeviction",
                     "when it is full it may evict a run's whole trace, which is one key");
    if (most && used > most / 10 * 9)
        findings_add(findings, FINDING_WARN, "raise its --maxmemory", "it is over 90%% full, so traces may be dropped");
    if (reply)
        freeReplyObject(reply);
}
