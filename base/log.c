#include "base/log.h"

#include "base/json/write.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <time.h>

#define BACKLOG_BYTES MIB
#define STOP_WAIT_SECONDS 1

static struct {
    enum log_level threshold;
    enum log_format format;
    pthread_mutex_t lock; /* It guards the rest. */
    pthread_cond_t changed;
    pthread_t thread;
    bool threaded, stopping;
    struct buf backlog;
    uint64_t dropped;
} logger = {.threshold = LOG_INFO, .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};

const char *log_level_name(int level)
{
    static const char *const names[] = {"debug", "info", "warn", "error", NULL};
    return names[level];
}

const char *log_format_name(int format)
{
    static const char *const names[] = {"text", "json", NULL};
    return names[format];
}

void log_configure(enum log_level threshold, enum log_format format)
{
    logger.threshold = threshold;
    logger.format = format;
}

static void format_line(struct buf *line, enum log_level level, const char *message)
{
    struct timespec now;
    struct tm utc;
    char stamp[40];
    clock_gettime(CLOCK_REALTIME, &now);
    size_t length = strftime(stamp, sizeof stamp, "%Y-%m-%dT%H:%M:%S", gmtime_r(&now.tv_sec, &utc));
    snprintf(stamp + length, sizeof stamp - length, ".%03dZ", (int)(now.tv_nsec / 1000000));
    if (logger.format == LOG_JSON) {
        json_open_object(line, NULL);
        json_put_text(line, "time", stamp);
        json_put_text(line, "level", log_level_name(level));
        json_put_text(line, "message", message);
        json_close_object(line);
    } else {
        buf_printf(line, "%s %-5s ", stamp, log_level_name(level));
        buf_add_printable(line, str_from(message));
    }
    buf_add_char(line, '\n');
}

static void *write_backlog(void *unused)
{
    (void)unused;
    pthread_mutex_lock(&logger.lock);
    while (logger.backlog.len || !logger.stopping) {
        if (!logger.backlog.len) {
            pthread_cond_wait(&logger.changed, &logger.lock);
            continue;
        }
        struct buf lines = buf_take(&logger.backlog);
        if (logger.dropped) {
            struct error note;
            error_set(&note, "%llu log lines were dropped: standard error was not read",
                      (unsigned long long)logger.dropped);
            format_line(&lines, LOG_WARN, note.text);
            logger.dropped = 0;
        }
        pthread_mutex_unlock(&logger.lock);
        fwrite(lines.ptr, 1, lines.len, stderr);
        buf_free(&lines);
        pthread_mutex_lock(&logger.lock);
    }
    logger.threaded = false;
    pthread_mutex_unlock(&logger.lock);
    return NULL;
}

void log_start_thread(void)
{
    pthread_mutex_lock(&logger.lock);
    logger.stopping = false;
    logger.threaded = pthread_create(&logger.thread, NULL, write_backlog, NULL) == 0;
    pthread_mutex_unlock(&logger.lock);
}

void log_stop_thread(void)
{
    pthread_mutex_lock(&logger.lock);
    bool threaded = logger.threaded;
    logger.stopping = true;
    pthread_cond_signal(&logger.changed);
    pthread_mutex_unlock(&logger.lock);
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += STOP_WAIT_SECONDS;
    if (threaded)
        pthread_timedjoin_np(logger.thread, NULL, &deadline);
}

void log_write(enum log_level level, const char *format, ...)
{
    if (level < logger.threshold)
        return;
    char message[2048];
    va_list arguments;
    va_start(arguments, format);
    text_format(message, sizeof message, format, arguments);
    va_end(arguments);

    struct buf line = {0};
    format_line(&line, level, message);
    pthread_mutex_lock(&logger.lock);
    if (!logger.threaded)
        fwrite(line.ptr, 1, line.len, stderr);
    else if (logger.backlog.len < BACKLOG_BYTES)
        buf_add_str(&logger.backlog, buf_str(&line));
    else
        logger.dropped++;
    pthread_cond_signal(&logger.changed);
    pthread_mutex_unlock(&logger.lock);
    buf_free(&line);
}
