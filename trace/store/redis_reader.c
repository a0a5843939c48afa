/* Reads records from Redis on a connection of its own. The next page is asked for before this one is read. */
#include "trace/store/backend.h"
#include "trace/store/redis.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#define PAGE_RECORDS "2000"
#define TIMEOUT_SECONDS 10

struct redis_reader {
    struct reader reader;
    struct redis_url url;
    redisContext *context;
    char *key, *last_id; /* the newest entry when it was opened */
    bool page_due;
    redisReply *page;
    size_t at;
    struct buf command;
    msgpack_zone zone;
};

static bool connection_failed(const struct redis_reader *r, struct error *error)
{
    bool timed_out = r->context->err == REDIS_ERR_IO && errno == EAGAIN;
    redis_explain(&r->url, timed_out ? "no reply in time" : r->context->errstr, error);
    return false;
}

static bool send_command(struct redis_reader *r, struct error *error)
{
    int done = 0, status = redisAppendFormattedCommand(r->context, r->command.ptr, r->command.len);
    r->command.len = 0;
    while (status == REDIS_OK && !done)
        status = redisBufferWrite(r->context, &done);
    return status == REDIS_OK || connection_failed(r, error);
}

/* Reads the next reply into r->page. */
static bool receive(struct redis_reader *r, struct error *error)
{
    if (r->page)
        freeReplyObject(r->page);
    void *reply = NULL;
    bool received = redisGetReply(r->context, &reply) == REDIS_OK && reply;
    r->page = reply;
    r->at = 0;
    if (!received)
        return connection_failed(r, error);
    if (r->page->type != REDIS_REPLY_ERROR)
        return true;
    redis_explain(&r->url, r->page->str, error);
    return false;
}

/* The id is absent for an empty page. */
static struct str newest_id(const redisReply *page)
{
    const redisReply *entry = redis_is_array(page, 1) ? page->element[page->elements - 1] : NULL;
    return entry && redis_is_array(entry, 2) ? redis_str(entry->element[0]) : STR_NONE;
}

static bool ask_from(struct redis_reader *r, const char *first_id, struct error *error)
{
    REDIS_COMMAND(&r->command, STR("XRANGE"), str_from(r->key), str_from(first_id), str_from(r->last_id), STR("COUNT"),
                  STR(PAGE_RECORDS));
    r->page_due = true;
    return send_command(r, error);
}

static bool turn_page(struct redis_reader *r, struct error *error)
{
    r->page_due = false;
    if (!receive(r, error))
        return false;
    struct str sequence = newest_id(r->page), time;
    uint64_t number;
    if (str_is(sequence, r->last_id) || !str_next(&sequence, '-', &time) || !str_to_u64(sequence, &number))
        return true;
    char *next = mem_printf("%.*s-%" PRIu64, STR_ARG(time), number + 1); /* "(" would need Redis 6.2 */
    bool asked = ask_from(r, next, error);
    free(next);
    return asked;
}

static struct str record_of(const redisReply *entry)
{
    const redisReply *fields = redis_is_array(entry, 2) ? entry->element[1] : NULL;
    for (size_t i = 0; fields && redis_is_array(fields, i + 2); i += 2)
        if (str_is(redis_str(fields->element[i]), "record"))
            return redis_str(fields->element[i + 1]);
    return STR("");
}

static enum read_result next_record(struct reader *reader, struct record *record, struct error *error)
{
    struct redis_reader *r = CONTAINER_OF(reader, struct redis_reader, reader);
    for (;;) {
        if (!r->page || !redis_is_array(r->page, r->at + 1)) {
            if (!r->page_due)
                return READ_END;
            if (!turn_page(r, error))
                return READ_FAILED;
            continue;
        }
        struct str rest = record->bytes = record_of(r->page->element[r->at++]);
        msgpack_zone_clear(&r->zone);
        bool whole = unpack_next(&rest, &r->zone, &record->fields) == UNPACK_OK && !rest.len;
        double format = whole ? field_number(&record->fields, "format") : NAN;
        if (!isnan(format))
            return store_check_format(r->key, format, TRACE_FORMAT, error) ? READ_RECORD : READ_FAILED;
        reader->damaged++;
    }
}

static void close_reader(struct reader *reader)
{
    struct redis_reader *r = CONTAINER_OF(reader, struct redis_reader, reader);
    if (r->page)
        freeReplyObject(r->page);
    redisFree(r->context);
    msgpack_zone_destroy(&r->zone);
    buf_free(&r->command);
    free(r->key);
    free(r->last_id);
    free(r);
}

static bool begin(struct redis_reader *r, const struct store_options *options, struct error *error)
{
    struct timeval timeout = {TIMEOUT_SECONDS, 0};
    r->context = *r->url.socket_path ? redisConnectUnixWithTimeout(r->url.socket_path, timeout)
                                     : redisConnectWithTimeout(r->url.endpoint.host, r->url.endpoint.port, timeout);
    if (!r->context)
        return FAIL(error, "out of memory");
    if (r->context->err || redisSetTimeout(r->context, timeout) != REDIS_OK)
        return connection_failed(r, error);
    for (int step = 0; redis_greeting(options, step, &r->command); step++)
        if (!send_command(r, error) || !receive(r, error) || !redis_check_greeting(options, r->page, error))
            return false;
    REDIS_COMMAND(&r->command, STR("XREVRANGE"), str_from(r->key), STR("+"), STR("-"), STR("COUNT"), STR("1"));
    if (!send_command(r, error) || !receive(r, error))
        return false;
    r->last_id = str_dup(newest_id(r->page));
    r->at = 1;
    return !*r->last_id || ask_from(r, "-", error);
}

struct reader *redis_reader_open(const struct store_options *options, struct error *error)
{
    struct redis_reader *r = mem_zalloc(sizeof *r);
    *r = (struct redis_reader){.reader = {next_record, close_reader, 0}, .url = options->redis};
    r->key = redis_key(options, "trace");
    if (!msgpack_zone_init(&r->zone, MSGPACK_ZONE_CHUNK_SIZE))
        abort();
    if (begin(r, options, error))
        return &r->reader;
    close_reader(&r->reader);
    return NULL;
}
