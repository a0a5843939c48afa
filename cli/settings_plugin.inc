/* Rows of the table in config.c. python/tailgate/vllm_plugin/settings.py reads these variables. */
    {"plugin", NULL, &setting_text, AT(for_plugin), FOR_PLUGIN,
     .help = "Switches the plugin on: `all`, or some of `steps`, `profile` and `replay`, separated by commas."},
    {"plugin-engine", NULL, &type_url, AT(for_plugin), FOR_PLUGIN,
     .help = "This engine's URL, as the daemon has it. By default the daemon recognises the engine by a request that it runs."},
    {"plugin-every", "1", &setting_count, AT(for_plugin), FOR_PLUGIN, .min = 1,
     .help = "One model step in this many is reported."},
