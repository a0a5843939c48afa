/* The log: one line per event on standard error. Any thread may write to it. */
#pragma once

#include "base/util.h"

enum log_level { LOG_DEBUG, LOG_INFO, LOG_WARN, LOG_ERROR };
enum log_format { LOG_TEXT, LOG_JSON };

/* The name of each choice, and NULL past the last. */
const char *log_level_name(int level);
const char *log_format_name(int format);

void log_configure(enum log_level threshold, enum log_format format);

/* Between these two, a thread of its own writes the lines, and a reader that stalls costs lines and nothing else. */
void log_start_thread(void);
void log_stop_thread(void);

void log_write(enum log_level level, const char *format, ...) PRINTF_LIKE(2, 3);

#define log_info(...) log_write(LOG_INFO, __VA_ARGS__)
#define log_warn(...) log_write(LOG_WARN, __VA_ARGS__)
#define log_error(...) log_write(LOG_ERROR, __VA_ARGS__)
