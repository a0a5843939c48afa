/*
 * Stores records in files. They gather on the loop, and go to a worker in batches. Only the worker touches the files
 * once they are open, and the store outlives every task.
 */
#include "net/worker.h"
#include "trace/store/backend.h"
#include "trace/store/history_file.h"
#include "trace/store/segments.h"

#include <stdlib.h>

#define BATCH_NS (20 * MILLISECOND)
#define BATCH_BYTES (256 * KIB)

struct batch_of_records {
    struct file_store *store;
    struct buf records, history;
    uint64_t count;
    bool records_written, history_written;
    struct error error;
};

struct file_store {
    struct store store;
    struct store_options options;
    struct history *history;
    struct worker *worker;
    struct timer timer;
    struct batch_of_records *batch; /* It is being gathered, or is NULL if there is nothing. */
    struct buf spare;

    struct segments segments;
    struct history_file history_file;
};

static void write_batch(void *arg)
{
    struct batch_of_records *batch = arg;
    struct file_store *s = batch->store;
    batch->history_written =
        !batch->history.len || history_file_append(&s->history_file, buf_str(&batch->history), &batch->error);
    batch->records_written = !batch->count || segments_append(&s->segments, buf_str(&batch->records),
                                                              s->options.max_file_bytes, &batch->error);
}

static void on_batch_written(void *owner, void *job)
{
    struct file_store *s = owner;
    struct batch_of_records *batch = job;
    struct store_status *status = &s->store.status;
    status->written += batch->records_written ? batch->count : 0;
    store_count_dropped(&s->store, batch->records_written ? 0 : batch->count);
    status->buffered_bytes -= batch->records.len + batch->history.len;
    if (!batch->records_written || !batch->history_written)
        store_set_problem(&s->store, batch->error.text);
    else if (batch->count && status->buffered_bytes < s->options.buffer_bytes / 2)
        store_set_problem(&s->store, NULL);
    buf_free(&s->spare);
    s->spare = batch->records;
    s->spare.len = 0;
    buf_free(&batch->history);
    free(batch);
}

static void hand_over(void *arg)
{
    static const struct task_type writing = {.work = write_batch, .done = on_batch_written, .done_keeps_job = true};
    struct file_store *s = arg;
    timer_stop(&s->timer);
    if (s->batch)
        task_start(NULL, s->worker, &writing, s->batch, s);
    s->batch = NULL;
}

/* Gives the batch that is being gathered, or NULL if the disk is too far behind. */
static struct batch_of_records *current_batch(struct file_store *s)
{
    if (s->store.status.buffered_bytes >= s->options.buffer_bytes) {
        store_set_problem(&s->store, "the disk is not keeping up");
        return NULL;
    }
    if (!s->batch) {
        s->batch = mem_zalloc(sizeof *s->batch);
        s->batch->store = s;
        s->batch->records = buf_take(&s->spare);
        timer_after(&s->timer, BATCH_NS);
    }
    return s->batch;
}

static void append(struct store *store, enum record_kind kind, struct str record)
{
    (void)kind;
    struct file_store *s = CONTAINER_OF(store, struct file_store, store);
    struct batch_of_records *batch = current_batch(s);
    if (!batch) {
        store_count_dropped(store, 1);
        return;
    }
    buf_add_str(&batch->records, record);
    batch->count++;
    store->status.buffered_bytes += record.len;
    if (batch->records.len >= MIN(BATCH_BYTES, s->options.max_file_bytes / 16))
        hand_over(s);
}

static void on_history_changed(void *arg, const struct history_entry *entry, bool forgotten)
{
    struct file_store *s = arg;
    struct batch_of_records *batch = forgotten ? NULL : current_batch(s); /* Loading forgets the same entries. */
    if (!batch)
        return;
    size_t before = batch->history.len;
    history_encode(&batch->history, entry);
    s->store.status.buffered_bytes += batch->history.len - before;
}

static void flush(struct store *store, void (*done)(void *arg), void *arg)
{
    struct file_store *s = CONTAINER_OF(store, struct file_store, store);
    hand_over(s);
    task_start(NULL, s->worker, &(struct task_type){.free = done}, arg, NULL); /* It ends after all earlier tasks. */
}

static void close_store(struct store *store)
{
    struct file_store *s = CONTAINER_OF(store, struct file_store, store);
    s->history->changed = NULL;
    hand_over(s);
    worker_free(s->worker);
    timer_stop(&store->quiet);
    segments_free(&s->segments);
    history_file_free(&s->history_file);
    buf_free(&s->spare);
    free(s);
}

struct store *file_store_open(struct event_base *base, const struct store_options *options, struct history *history,
                              struct error *error)
{
    static const struct store_ops ops = {append, flush, close_store};
    struct reader *readable = file_reader_open(options->state_dir, error);
    if (!readable)
        return NULL;
    reader_close(readable);

    struct file_store *s = mem_zalloc(sizeof *s);
    *s = (struct file_store){.store = {.ops = &ops, .status.kind = "files"}, .options = *options, .history = history};
    store_init(&s->store, base);
    timer_init(&s->timer, base, hand_over, s);
    if (!segments_list(&s->segments, options->state_dir, error) ||
        !history_file_open(&s->history_file, options->state_dir, history, error)) {
        close_store(&s->store);
        return NULL;
    }
    s->worker = worker_new(base);
    history->changed = on_history_changed;
    history->arg = s;
    return &s->store;
}
