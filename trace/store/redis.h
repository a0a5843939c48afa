/* What the Redis store and its reader share: key names, and the commands that begin a connection. */
#pragma once

#include "trace/store/store.h"

#include <hiredis/hiredis.h>

/* Gives "tailgate:RUN:NAME", for free(). */
char *redis_key(const struct store_options *options, const char *name);

/* Appends one command in Redis's wire format. */
void redis_format(struct buf *out, size_t count, const struct str *words);

#define REDIS_COMMAND(out, ...) redis_format(out, COUNT_OF(((struct str[]){__VA_ARGS__})), (struct str[]){__VA_ARGS__})

/* Appends command number `step` of the greeting: log in, choose the database, read the format. False past the end. */
bool redis_greeting(const struct store_options *options, int step, struct buf *command);

/* Checks the reply to any step of the greeting. */
bool redis_check_greeting(const struct store_options *options, const redisReply *reply, struct error *error);

/*
 * True for an error by which a server says that it has not carried out the command, and takes no writes for now, as
 * after a failover. The same command may succeed on a new connection.
 */
bool redis_is_unfit(const redisReply *reply);

/* Sets `error` to "Redis at WHERE: PROBLEM", with no password. */
void redis_explain(const struct redis_url *url, const char *problem, struct error *error);

static inline struct str redis_str(const redisReply *reply)
{
    return reply->type == REDIS_REPLY_STRING ? (struct str){reply->str, reply->len} : STR_NONE;
}

static inline bool redis_is_array(const redisReply *reply, size_t least)
{
    return reply->type == REDIS_REPLY_ARRAY && reply->elements >= least;
}
