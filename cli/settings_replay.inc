/* Rows of the table in config.c. */
    {"tokens", NULL, &setting_text, AT(replay.tokens), FOR_REPLAY, .flag_only = true,
     .help = "A JSONL file of the requests' own prompts and outputs. Forcing the outputs needs the vLLM plugin."},
    {"salt", "on", &setting_choice, AT(replay.salt), FOR_REPLAY, .flag_only = true, .choice = toggle_name,
     .help = "Whether prompts differ from those of every other run, so that no cache and no history knows them."},
    {"tool-time", "0s", &setting_duration, AT(replay.tool_ns), FOR_REPLAY, .flag_only = true, .max = 3600 * SECOND,
     .help = "From the end of one turn of a conversation to the next."},
    {"table", "text", &setting_choice, AT(replay.as_json), FOR_REPLAY, .flag_only = true, .choice = sim_format_name,
     .help = "The form of the table."},
