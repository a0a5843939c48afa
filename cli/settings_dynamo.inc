/* Rows of the table in config.c. */
    {"dynamo-url", NULL, &type_url, AT(serve.fleet.dynamo.url), FOR_FLEET, .secret = true,
     .help = "Where a Dynamo frontend lists its workers, as in `http://host:8001`. It takes the place of `TAILGATE_ENGINES`."},
    {"dynamo-frontend", NULL, &type_url, AT(serve.fleet.dynamo.frontend), FOR_FLEET, .secret = true,
     .help = "Where that frontend takes generations. By default, on the port before."},
    {"dynamo-timeout", "40s", &setting_duration, AT(serve.fleet.dynamo.timeout_ns), FOR_FLEET, .min = MILLISECOND,
     .help = "How long discovery may take to answer, a sync waits for it to confirm the workers, and an unlisted worker is kept."},
