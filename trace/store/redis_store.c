/*
 * Stores records in Redis.
 * Commands wait in batches, and one batch at a time is pipelined. If the connection breaks, that batch's unanswered
 * records count as dropped and are not sent again: Redis may have stored them, and a doubled record would mislead.
 * Commands that a server refuses as unfit, such as a primary that has become a replica, were certainly not carried out.
 * They stay, and the connection is made anew once the rest of their batch is answered.
 * After each connect, and before any batch, the store claims the format and, the first time, reads the history.
 */
#include "trace/store/backend.h"
#include "trace/store/history_codec.h"
#include "trace/store/redis_link.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define BATCH_NS (20 * MILLISECOND)
#define BATCH_BYTES (128 * KIB)
#define FLUSH_WAIT_NS (2 * SECOND)

struct command {
    uint32_t length;
    bool is_record, refused;
};

struct commands {
    struct link link;
    uint64_t number;
    struct buf bytes;
    VEC(struct command) list;
    size_t answered;
    bool sent;
    struct error refusal; /* empty unless a command is `refused` */
};

struct waiter {
    struct link link;
    uint64_t batch_number, deadline_ns;
    void (*done)(void *arg), *arg;
};

struct redis_store {
    struct store store;
    struct store_options options;
    struct history *history;
    struct redis_link link;
    char *stream_key, *history_key, max_records[16];
    enum { CLAIMING, READING_HISTORY, WRITING } stage;
    bool history_read;
    history_entries stored_history;
    struct buf scratch;

    struct list batches, waiters;
    uint64_t last_batch_number;
    struct timer batch_timer, waiter_timer;
};

static struct commands *oldest_batch(const struct redis_store *s)
{
    return LIST_FIRST_OF(&s->batches, struct commands, link);
}

static void retire(struct redis_store *s, struct commands *batch)
{
    for (size_t i = batch->answered; i < batch->list.count; i++)
        store_count_dropped(&s->store, batch->list.items[i].is_record);
    s->store.status.buffered_bytes -= batch->bytes.len;
    list_remove(&s->batches, &batch->link);
    buf_free(&batch->bytes);
    VEC_FREE(&batch->list);
    free(batch);
    if (s->waiters.count)
        timer_soon(&s->waiter_timer);
}

/* Makes a batch that was sent into an unsent one, of only its refused commands. */
static void keep_refused(struct redis_store *s, struct commands *batch)
{
    struct commands kept = {.link = batch->link, .number = batch->number};
    for (size_t i = 0, at = 0; i < batch->list.count; at += batch->list.items[i++].length) {
        const struct command *command = &batch->list.items[i];
        if (command->refused) {
            buf_add(&kept.bytes, batch->bytes.ptr + at, command->length);
            VEC_ADD(&kept.list, (struct command){command->length, command->is_record, false});
        } else if (i >= batch->answered) {
            store_count_dropped(&s->store, command->is_record);
        }
    }
    s->store.status.buffered_bytes -= batch->bytes.len - kept.bytes.len;
    buf_free(&batch->bytes);
    VEC_FREE(&batch->list);
    *batch = kept;
}

static void send_oldest(void *arg)
{
    struct redis_store *s = arg;
    struct commands *batch = oldest_batch(s);
    if (!batch || batch->sent || !s->link.up || s->stage != WRITING)
        return;
    batch->sent = true;
    for (size_t i = 0, at = 0; i < batch->list.count; at += batch->list.items[i++].length)
        redis_link_send(&s->link, (struct str){batch->bytes.ptr + at, batch->list.items[i].length});
}

static bool queue_command(struct redis_store *s, bool is_record, size_t count, const struct str *words)
{
    if (s->store.status.buffered_bytes >= s->options.buffer_bytes) {
        if (!s->store.status.problem)
            store_set_problem(&s->store, "Redis is not keeping up");
        return false;
    }
    struct commands *batch = LIST_LAST_OF(&s->batches, struct commands, link);
    if (!batch || batch->sent || batch->bytes.len >= BATCH_BYTES) {
        batch = mem_zalloc(sizeof *batch);
        batch->number = ++s->last_batch_number;
        list_append(&s->batches, &batch->link);
    }
    size_t before = batch->bytes.len;
    redis_format(&batch->bytes, count, words);
    struct command command = {(uint32_t)(batch->bytes.len - before), is_record, false};
    VEC_ADD(&batch->list, command);
    s->store.status.buffered_bytes += command.length;
    if (!s->batch_timer.due_ns)
        timer_after(&s->batch_timer, BATCH_NS);
    return true;
}

static void append(struct store *store, enum record_kind kind, struct str record)
{
    struct redis_store *s = CONTAINER_OF(store, struct redis_store, store);
    const struct str words[] = {
        STR("XADD"), str_from(s->stream_key),          STR("MAXLEN"), STR("~"), str_from(s->max_records), STR("*"),
        STR("kind"), str_from(record_kind_name(kind)), STR("record"), record};
    store_count_dropped(store, !queue_command(s, true, COUNT_OF(words), words));
}

static void on_history_changed(void *arg, const struct history_entry *entry, bool forgotten)
{
    struct redis_store *s = arg;
    char field[20];
    snprintf(field, sizeof field, "%016" PRIx64, entry->prompt_hash);
    s->scratch.len = 0;
    history_encode(&s->scratch, entry);
    const struct str words[] = {forgotten ? STR("HDEL") : STR("HSET"), str_from(s->history_key), str_from(field),
                                buf_str(&s->scratch)};
    queue_command(s, false, forgotten ? 3 : 4, words);
}

static void send_now(struct redis_store *s, size_t count, const struct str *words)
{
    struct buf command = {0};
    redis_format(&command, count, words);
    redis_link_send(&s->link, buf_str(&command));
    buf_free(&command);
}

static void scan_history(struct redis_store *s, struct str cursor)
{
    s->stage = READING_HISTORY;
    send_now(s, 5, (struct str[]){STR("HSCAN"), str_from(s->history_key), cursor, STR("COUNT"), STR("1000")});
}

static void start_writing(struct redis_store *s)
{
    s->stage = WRITING;
    store_set_problem(&s->store, NULL);
    send_oldest(s);
}

static void on_history_page(struct redis_store *s, const redisReply *reply)
{
    if (!redis_is_array(reply, 2) || !redis_is_array(reply->element[1], 0)) {
        redis_link_fail(&s->link, reply->type == REDIS_REPLY_ERROR ? reply->str : "unexpected reply to HSCAN");
        return;
    }
    struct error error;
    const redisReply *fields = reply->element[1];
    for (size_t i = 1; i < fields->elements; i += 2) {
        if (!history_decode(redis_str(fields->element[i]), s->history_key, &s->stored_history, NULL, &error)) {
            redis_link_fail(&s->link, error.text);
            return;
        }
    }
    if (!str_is(redis_str(reply->element[0]), "0")) {
        scan_history(s, redis_str(reply->element[0]));
        return;
    }
    s->history_read = true;
    history_restore(s->history, s->stored_history.items, s->stored_history.count);
    VEC_FREE(&s->stored_history);
    start_writing(s);
}

static void on_answer(struct redis_store *s, const redisReply *reply)
{
    struct commands *batch = oldest_batch(s);
    struct store_status *status = &s->store.status;
    struct command *command = &batch->list.items[batch->answered++];
    if (redis_is_unfit(reply)) {
        command->refused = true;
        error_set(&batch->refusal, "%s", reply->str);
    } else if (reply->type == REDIS_REPLY_ERROR) {
        struct error error;
        redis_explain(&s->options.redis, reply->str, &error);
        store_set_problem(&s->store, error.text);
        store_count_dropped(&s->store, command->is_record);
    } else if (command->is_record) {
        status->written++;
        if (status->problem && status->buffered_bytes < s->options.buffer_bytes / 2)
            store_set_problem(&s->store, NULL);
    }
    if (batch->answered < batch->list.count)
        return;
    if (*batch->refusal.text) {
        redis_link_fail(&s->link, batch->refusal.text);
        keep_refused(s, batch);
        return;
    }
    retire(s, batch);
    if (s->batches.count > 1 || s->waiters.count)
        send_oldest(s);
    else if (s->batches.count && !s->batch_timer.due_ns)
        timer_after(&s->batch_timer, BATCH_NS);
}

static void on_reply(void *arg, const redisReply *reply)
{
    struct redis_store *s = arg;
    if (s->stage == WRITING)
        on_answer(s, reply);
    else if (s->stage == READING_HISTORY)
        on_history_page(s, reply);
    else if (redis_is_unfit(reply))
        redis_link_fail(&s->link, reply->str);
    else if (s->history_read) /* Any other failure of the claim, as on a full Redis, shows with the first record. */
        start_writing(s);
    else
        scan_history(s, STR("0"));
}

static void on_up(void *arg)
{
    struct redis_store *s = arg;
    char *key = redis_key(&s->options, "format"), *format = mem_printf("%d", TRACE_FORMAT);
    s->stage = CLAIMING;
    send_now(s, 3, (struct str[]){STR("SET"), str_from(key), str_from(format)});
    free(key);
    free(format);
}

static void on_down(void *arg, const char *problem)
{
    struct redis_store *s = arg;
    store_set_problem(&s->store, problem);
    VEC_FREE(&s->stored_history);
    struct commands *batch = oldest_batch(s);
    if (batch && *batch->refusal.text)
        keep_refused(s, batch);
    else if (batch && batch->sent)
        retire(s, batch);
    timer_soon(&s->waiter_timer);
}

static void release_waiters(void *arg)
{
    struct redis_store *s = arg;
    for (struct waiter *waiter; (waiter = LIST_FIRST_OF(&s->waiters, struct waiter, link));) {
        bool pending = s->batches.count && oldest_batch(s)->number <= waiter->batch_number;
        bool down = !s->link.up && s->store.status.problem;
        if (pending && !down && clock_now() < waiter->deadline_ns) {
            timer_at(&s->waiter_timer, waiter->deadline_ns);
            return;
        }
        struct waiter due = *waiter;
        list_remove(&s->waiters, &waiter->link);
        free(waiter);
        due.done(due.arg);
    }
}

static void flush(struct store *store, void (*done)(void *arg), void *arg)
{
    struct redis_store *s = CONTAINER_OF(store, struct redis_store, store);
    struct waiter *waiter = mem_zalloc(sizeof *waiter);
    *waiter = (struct waiter){{0}, s->last_batch_number, clock_now() + FLUSH_WAIT_NS, done, arg};
    list_append(&s->waiters, &waiter->link);
    send_oldest(s);
    timer_soon(&s->waiter_timer);
}

static void close_store(struct store *store)
{
    struct redis_store *s = CONTAINER_OF(store, struct redis_store, store);
    s->history->changed = NULL;
    redis_link_stop(&s->link);
    LIST_FOR_EACH (batch, &s->batches, struct commands, link)
        retire(s, batch);
    release_waiters(s);
    timer_stop(&s->batch_timer);
    timer_stop(&s->waiter_timer);
    timer_stop(&store->quiet);
    VEC_FREE(&s->stored_history);
    buf_free(&s->scratch);
    free(s->stream_key);
    free(s->history_key);
    free(s);
}

struct store *redis_store_open(struct event_base *base, const struct store_options *options, struct history *history)
{
    static const struct store_ops ops = {append, flush, close_store};
    static const struct redis_link_events events = {on_up, on_down, on_reply};
    struct redis_store *s = mem_zalloc(sizeof *s);
    *s = (struct redis_store){.store = {.ops = &ops, .status.kind = "redis"},
                              .options = *options,
                              .history = history,
                              .stream_key = redis_key(options, "trace"),
                              .history_key = redis_key(options, "history")};
    snprintf(s->max_records, sizeof s->max_records, "%u", options->max_redis_records);
    store_init(&s->store, base);
    timer_init(&s->batch_timer, base, send_oldest, s);
    timer_init(&s->waiter_timer, base, release_waiters, s);
    redis_link_start(&s->link, base, &s->options, &events, s);
    history->changed = on_history_changed;
    history->arg = s;
    return &s->store;
}
