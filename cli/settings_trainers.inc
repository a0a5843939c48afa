/* Rows of the table in config.c. */
    {"queue-timeout", "none", &setting_duration, AT(serve.trainer.queue_timeout_ns), FOR_SERVE, .zero_word = "none", .min = MILLISECOND,
     .help = "A request that has not started after this long gets a 503, for a client whose own timeout would otherwise end it in mid-generation."},
    {"pause-warning", "5m", &setting_duration, AT(serve.trainer.pause_warning_ns), FOR_SERVE, .zero_word = "none", .min = MILLISECOND,
     .help = "The log warns, at this interval, while a trainer keeps admission closed."},
