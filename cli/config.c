/* The table of settings, from which parsing, `--help` and docs/settings.md all come. */
#include "cli/config.h"

#include "base/log.h"
#include "cli/config_types.h"
#include "sim/offline/fleet.h"
#include "sim/offline/table.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#define AT(field) offsetof(struct config, field)
#define FOR_ALL (~(unsigned)FOR_PLUGIN)
#define FOR_CLIENTS (FOR_TRACE | FOR_TOP | FOR_PUSH | FOR_REPLAY | FOR_PLUGIN)
#define FOR_FLEET (FOR_SERVE | FOR_DOCTOR)
#define FOR_STORE (FOR_FLEET | FOR_TRACE)

/* clang-format off */
static const struct setting rows[] = {
    {"listen", "127.0.0.1:8470", &type_endpoint, AT(serve.listen), FOR_SERVE,
     .help = "The address to listen on. Port 0 picks a free port and prints it."},
    {"engines", NULL, &type_engines, AT(serve.fleet.urls), FOR_FLEET, .secret = true,
     .help = "The engines. A query overrides what is detected, as in `http://host:8000?slots=64`."},
    {"trained-model", NULL, &setting_text, AT(serve.fleet.trained_model), FOR_FLEET,
     .help = "Which of several models is being trained. Calls that name no model go to it."},
    {"pools", "on", &setting_choice, AT(serve.pools), FOR_FLEET, .choice = toggle_name,
     .help = "With `off`, all engines count as one model, whatever they call it."},
    {"url", NULL, &type_url, AT(url), FOR_CLIENTS, .secret = true,
     .help = "Where the daemon is. By default `" DEFAULT_URL "`."},
    {"token", NULL, &type_token, AT(serve.token), FOR_SERVE | FOR_CLIENTS, .secret = true,
     .help = "The bearer token that clients must send to the daemon."},
    {"engine-token", NULL, &type_token, AT(serve.fleet.engine_token), FOR_FLEET, .secret = true,
     .help = "The engines' own API key."},
    {"allowed-hosts", NULL, &type_hosts, AT(serve.fleet.allowed_hosts), FOR_FLEET,
     .help = "Further hosts on which engines may be added, registered or discovered."},
    {"max-body", "512MiB", &setting_size, AT(serve.max_body), FOR_SERVE, .min = KIB,
     .help = "The largest request body."},
    {"max-reply", "1GiB", &setting_size, AT(serve.max_reply), FOR_SERVE, .min = KIB,
     .help = "The largest reply to a generation. A larger one fails with a 502."},

    {"max-memory", "auto", &setting_size, AT(limits.max_memory), FOR_SERVE, .zero_word = "auto", .min = 256 * KIB,
     .help = "The memory budget for requests and replies. When it is half used, replies go to disk, and when it is full, new requests wait. `auto` is half of the machine's or cgroup's memory."},
    {"max-spill", "auto", &setting_size, AT(limits.max_spill), FOR_SERVE, .zero_word = "auto", .min = 16 * KIB,
     .help = "The disk space that replies may take in the state folder. `auto` is half of the free space."},
    {"read-timeout", "1m", &setting_duration, AT(limits.read_timeout_ns), FOR_SERVE, .zero_word = "none", .min = 10 * MILLISECOND,
     .help = "An upload gets a 408 if it stalls, or averages under 4 KiB a second, for this long."},
    {"idle-timeout", "1h", &setting_duration, AT(limits.idle_timeout_ns), FOR_SERVE, .zero_word = "none", .min = 10 * MILLISECOND,
     .help = "A client is disconnected after this long between requests, or without reading its reply."},
    {"allow-no-token", "off", &setting_choice, AT(allow_no_token), FOR_SERVE, .choice = toggle_name,
     .help = "Whether the daemon may listen beyond loopback with no token. Anyone who reaches the port can then replace the weights."},
    {"exit-with-parent", "off", &setting_choice, AT(exit_with_parent), FOR_SERVE, .choice = toggle_name,
     .help = "Whether the daemon stops when the thread that started it ends."},

    {"policy", "auto", &setting_choice, AT(serve.sched.policy), FOR_SERVE, .choice = policy_name,
     .help = "How requests are ordered and placed."},
    {"max-inflight", "auto", &setting_count, AT(serve.sched.max_inflight), FOR_SERVE, .zero_word = "auto", .min = 1,
     .help = "The most sequences that one replica runs at once. `auto` is its number of slots."},
    {"max-inflight-total", "none", &setting_count, AT(serve.sched.max_inflight_total), FOR_SERVE, .zero_word = "none", .min = 1,
     .help = "The most sequences that the whole fleet runs at once."},
    {"wave-gap", "250ms", &setting_duration, AT(serve.sched.wave_gap_ns), FOR_SERVE, .min = MILLISECOND,
     .help = "A wave ends when it has had nothing queued or running for this long."},
    {"wave-max-requests", "131072", &setting_count, AT(serve.sched.wave_max_requests), FOR_SERVE, .min = 1,
     .help = "A new wave begins after this many samples, even if the trainer never pauses."},
    {"history-prompts", "200000", &setting_count, AT(serve.history_prompts), FOR_SERVE, .zero_word = "none", .min = 1,
     .help = "The number of recent prompts whose lengths are remembered."},
    {"history-decay", "0.5", &setting_fraction, AT(serve.history_decay), FOR_SERVE,
     .help = "The weight that a prompt's old lengths keep each time that it comes again."},
    {"cut", "on", &setting_choice, AT(serve.cut), FOR_SERVE, .choice = toggle_name,
     .help = "Whether a generation may be stopped, and resumed from its tokens."},
    {"cut-every", "none", &setting_count, AT(serve.cut_every), FOR_SERVE, .zero_word = "none", .min = 1,
     .help = "For tests: cut every generation that can be cut after this many tokens."},
    {"cut-after", "none", &setting_duration, AT(serve.cut_after_ns), FOR_SERVE, .zero_word = "none", .min = MILLISECOND,
     .help = "For tests: cut by an abort every engine call that can be, after this long."},
    {"cut-seed", "none", &setting_count, AT(serve.cut_seed), FOR_SERVE, .zero_word = "none", .min = 1,
     .help = "For tests: makes llama-server's draws for the pieces of cut generations repeatable."},
    {"split", "on", &setting_choice, AT(serve.split), FOR_SERVE, .choice = toggle_name,
     .help = "Whether the choices of one request may run on different replicas."},

    {"poll-interval", "1s", &setting_duration, AT(serve.fleet.poll_interval_ns), FOR_SERVE, .min = MILLISECOND,
     .help = "How often health and metrics are sampled."},
    {"probe-timeout", "5s", &setting_duration, AT(serve.fleet.probe_timeout_ns), FOR_FLEET, .min = MILLISECOND,
     .help = "How long one poll may take. An engine is dead after three with no sign of life."},
    {"engine-timeout", "2m", &setting_duration, AT(serve.fleet.engine_timeout_ns), FOR_SERVE, .zero_word = "none", .min = MILLISECOND,
     .help = "Requests are placed again once their engine has been dead, or their replica has made no progress, for this long."},
    {"retries", "3", &setting_count, AT(serve.retries), FOR_SERVE, .max = 1000,
     .help = "How many times a sample is retried after an engine fails."},
    {"episode-hold", "4m", &setting_duration, AT(serve.sched.max_withhold_ns), FOR_SERVE, .zero_word = "off", .min = MILLISECOND,
     .help = "How long an agent's turn may be held back, to keep other episodes in the prefix caches."},
    {"hold-timeout", "10m", &setting_duration, AT(serve.sched.hold_timeout_ns), FOR_SERVE, .zero_word = "none", .min = MILLISECOND,
     .help = "Requests fail after this long with no usable replica and no sync running."},
    {"drain-timeout", "2h", &setting_duration, AT(serve.sync.drain_timeout_ns), FOR_SERVE, .zero_word = "none", .min = MILLISECOND,
     .help = "How long a weight update waits for earlier requests to finish."},
    {"drain-escalation", "auto", &setting_choice, AT(serve.sync.escalation), FOR_SERVE, .choice = escalation_name,
     .help = "What happens when a drain times out: the update is cancelled, or the remaining requests move to the new weights, or they are aborted. `auto` cancels a sync, but aborts requests for a trainer's own update."},
    {"max-staleness", "none", &setting_count, AT(serve.sync.max_staleness), FOR_SERVE, .zero_word = "none", .min = 1, .max = INT32_MAX,
     .help = "The most weight updates that one sample may cross. The next update waits for it to finish."},
    {"catch-up", "on", &setting_choice, AT(serve.sync.catch_up), FOR_SERVE, .choice = toggle_name,
     .help = "Whether a new or restarted engine is given the current weights, from their checkpoint or their sender."},
    {"require-sync", "off", &setting_choice, AT(serve.fleet.require_sync), FOR_SERVE, .choice = toggle_name,
     .help = "Whether requests wait until a first sync has committed, as for engines that start with dummy weights."},
    {"sync-timeout", "10m", &setting_duration, AT(serve.sync.phase_timeout_ns), FOR_SERVE, .min = MILLISECOND,
     .help = "The deadline for each bucket, and for each phase of a sync except the drain."},
    {"shutdown-timeout", "none", &setting_duration, AT(serve.shutdown_timeout_ns), FOR_SERVE, .zero_word = "none", .min = MILLISECOND,
     .help = "After SIGTERM, requests that have not finished in this time get a 503."},

    {"state-dir", NULL, &setting_text, AT(store.state_dir), FOR_STORE,
     .help = "The folder for the fleet's state, traces and history. Only one daemon can use it at a time. "
             "By default `$XDG_STATE_HOME/tailgate`, or `~/.local/state/tailgate`."},
    {"redis-url", NULL, &type_redis, AT(store.redis), FOR_STORE, .secret = true,
     .help = "A Redis server that keeps traces and history in place of the state folder."},
    {"run", "default", &type_run, AT(store.run), FOR_STORE,
     .help = "The name of this run. Its Redis keys begin with `tailgate:NAME:`."},
    {"trace", "all", &setting_choice, AT(serve.tracer.level), FOR_SERVE, .choice = trace_level_name,
     .help = "Which records are written."},
    {"trace-decisions", "0", &setting_fraction, AT(serve.tracer.decision_share), FOR_SERVE,
     .help = "The share of placements that get a `decision` record."},
    {"trace-speculation", "on", &setting_choice, AT(serve.tracer.replays_drafts), FOR_SERVE, .choice = toggle_name,
     .help = "Whether to estimate what speculative decoding would gain, using at most 2% of the daemon's CPU time."},
    {"trace-max-size", "1GiB", &setting_size, AT(store.max_file_bytes), FOR_SERVE, .min = 64 * KIB,
     .help = "The disk space for trace files. The oldest are removed first."},
    {"trace-max-records", "1000000", &setting_count, AT(store.max_redis_records), FOR_SERVE, .min = 1,
     .help = "Roughly how many records Redis keeps. The oldest are removed first."},
    {"trace-buffer", "64MiB", &setting_size, AT(store.buffer_bytes), FOR_SERVE, .min = 16 * KIB,
     .help = "The memory in which records wait while their store is down or slow."},

    {"format", "jsonl", &type_name_filter, AT(trace.query), FOR_TRACE, .flag_only = true, .choice = dump_format_name,
     .help = "The form of the output."},
    {"kind", NULL, &type_name_filter, AT(trace.query), FOR_TRACE, .flag_only = true, .choice = record_kind_name,
     .help = "Only records of these kinds, separated by commas."},
    {"wave", NULL, &type_name_filter, AT(trace.query), FOR_TRACE, .flag_only = true,
     .help = "Only records of this wave."},
    {"replica", NULL, &type_name_filter, AT(trace.query), FOR_TRACE, .flag_only = true,
     .help = "Only records that name this replica."},
    {"since", NULL, &type_time_filter, AT(trace.query), FOR_TRACE, .flag_only = true,
     .help = "Only records from this time on."},
    {"until", NULL, &type_time_filter, AT(trace.query), FOR_TRACE, .flag_only = true,
     .help = "Only records up to this time."},
    {"input", NULL, &setting_text, AT(trace.input), FOR_TRACE, .flag_only = true,
     .help = "Read this msgpack dump instead of a daemon or a store."},
    {"output", NULL, &setting_text, AT(trace.output), FOR_TRACE, .flag_only = true,
     .help = "Write this file instead of standard output."},

    {"refresh", "1s", &setting_duration, AT(refresh_ns), FOR_TOP, .flag_only = true, .min = 10 * MILLISECOND,
     .help = "How often a terminal is redrawn. Anything else gets one plain view."},

    {"listen", "127.0.0.1:8100", &type_endpoint, AT(engine.listen), FOR_ENGINE, .flag_only = true,
     .help = "The first engine's port; the others follow it. Port 0 picks them. Standard output gives the URLs."},
    {"count", "1", &setting_count, AT(engine.count), FOR_ENGINE, .flag_only = true, .min = 1, .max = 4096,
     .help = "Engines, each with a port of its own."},
    {"ranks", "1", &setting_count, AT(engine.ranks), FOR_ENGINE, .flag_only = true, .min = 1, .max = MAX_RANKS,
     .help = "Data-parallel ranks behind each port."},
    {"dialect", "vllm", &setting_choice, AT(engine.dialect), FOR_ENGINE, .flag_only = true, .choice = sim_dialect_name,
     .help = "Whose routes it speaks."},
    {"hardware", "qwen3-8b", &setting_choice, AT(engine.preset), FOR_ENGINE, .flag_only = true, .choice = hardware_preset_name,
     .help = "The model, on H100s, whose step cost and KV capacity each rank has."},
    {"fleet", NULL, &type_fleet, AT(engine.fleet), FOR_ENGINE, .flag_only = true,
     .help = "Engines that differ, as in `6xqwen3-8b,2xqwen3-8b:slowdown=1.7`. It takes the place of `--count` and `--hardware`."},
    {"prefix-cache", "off", &setting_choice, AT(engine.prefix_cache), FOR_ENGINE, .flag_only = true, .choice = toggle_name,
     .help = "Whether siblings share their prompt, and free KV memory keeps contexts for later calls."},
    {"slots", "auto", &setting_count, AT(engine.slots), FOR_ENGINE, .flag_only = true, .zero_word = "auto", .min = 1,
     .help = "Sequences that a rank runs at once."},
    {"kv-tokens", "auto", &setting_count, AT(engine.kv_tokens), FOR_ENGINE, .flag_only = true, .zero_word = "auto", .min = 1,
     .help = "A rank's KV capacity."},
    {"speed", "1", &setting_positive, AT(engine.speed), FOR_ENGINE, .flag_only = true,
     .help = "How many times faster than the hardware it runs."},
    {"tokens-per-step", "1", &setting_positive, AT(engine.tokens_per_step), FOR_ENGINE, .flag_only = true,
     .help = "The mean number of tokens that a step gives each sequence. Above 1, the engine says that it speculates."},
    {"draft-depth", "0", &setting_count, AT(engine.draft_depth), FOR_ENGINE, .flag_only = true,
     .help = "The draft tokens that a step checks for each sequence. Each costs as much as prefilling a token."},
    {"median-tokens", "1000", &setting_count, AT(engine.median_tokens), FOR_ENGINE, .flag_only = true, .min = 1, .max = 1000000,
     .help = "The median length of a sample."},
    {"seed", "0", &setting_count, AT(engine.seed), FOR_ENGINE, .flag_only = true,
     .help = "Decides every length and token."},
    {"faults", NULL, &type_faults, AT(engine.faults), FOR_ENGINE, .flag_only = true,
     .help = "Faults that each engine starts with. `POST /sim/faults` replaces them."},
    {"parser", "off", &setting_choice, AT(engine.parser), FOR_ENGINE, .flag_only = true, .choice = toggle_name,
     .help = "Whether a simulated vLLM parses reasoning and tool calls out of its whole replies to chats."},
    {"admin-api-key", NULL, &type_token, AT(engine.admin_key), FOR_ENGINE, .flag_only = true, .secret = true,
     .help = "The key that a simulated SGLang wants for admin routes. With `none` it refuses them, as a real one with no key does. By default they are open."},

    {"fleet", NULL, &type_fleet, AT(sim.fleet), FOR_SIM, .flag_only = true,
     .help = "The replicas, as in `6xqwen3-8b,2xqwen3-8b:slowdown=1.7`. By default those that a trace dump describes, "
             "or else `" FLEET_DEFAULT "`."},
    {"policies", "all", &type_rows, AT(sim.rows), FOR_SIM, .flag_only = true, .choice = table_row_name,
     .zero_word = "all", .help = "The rows of the table, separated by commas."},
    {"max-tokens", NULL, &setting_count, AT(input.max_tokens), FOR_SIM, .flag_only = true, .min = 1,
     .help = "The limit on each request's output. By default the one that the input shows."},
    {"columns", NULL, &setting_text, AT(input.columns), FOR_SIM | FOR_REPLAY, .flag_only = true,
     .help = "What the input calls its columns or JSON paths, as in `output_tokens=gen_len,group=meta.question`."},
    {"bytes-per-token", NULL, &setting_positive, AT(input.bytes_per_token), FOR_SIM | FOR_REPLAY, .flag_only = true,
     .help = "Estimate lengths from the text in a JSON log, at so many bytes of UTF-8 for a token, such as `3.5`."},
    {"save-lengths", NULL, &setting_text, AT(sim.lengths_path), FOR_SIM, .flag_only = true,
     .help = "Write the requests, as they were read, to this CSV file."},
    {"cutting", "abort", &setting_choice, AT(sim.options.cutting), FOR_SIM, .flag_only = true, .choice = sim_cutting_name,
     .help = "How `auto` may stop a generation, to resume it later or elsewhere."},
    {"prefix-sharing", "on", &setting_choice, AT(sim.options.shares_prompts), FOR_SIM, .flag_only = true,
     .choice = toggle_name, .help = "Whether siblings on one replica compute and store their prompt once."},
    {"round-trip", "2ms", &setting_duration, AT(sim.options.round_trip_ns), FOR_SIM, .flag_only = true,
     .max = 60 * SECOND, .help = "What a call costs on top of the engine's work."},
    {"arrival", "100ms", &setting_duration, AT(sim.options.arrival_ns), FOR_SIM, .flag_only = true,
     .max = 3600 * SECOND, .help = "From a wave's first request to its last."},
    {"poll", "1s", &setting_duration, AT(sim.options.poll_ns), FOR_SIM, .flag_only = true, .zero_word = "never",
     .min = MILLISECOND, .help = "How often the engines' metrics are read."},
    {"tool-time", "0s", &setting_duration, AT(sim.options.tool_ns), FOR_SIM, .flag_only = true, .max = 3600 * SECOND,
     .help = "From the end of one turn of an episode to the next, where the input gives no time."},
    {"orders", "3", &setting_count, AT(sim.orders), FOR_SIM, .flag_only = true, .min = 1, .max = 1000,
     .help = "Figures are means over this many orders of arrival: the input's own, then shuffles of it."},
    {"table", "text", &setting_choice, AT(sim.as_json), FOR_SIM, .flag_only = true, .choice = sim_format_name,
     .help = "The form of the table."},
    {"report", NULL, &setting_text, AT(sim.report), FOR_SIM, .flag_only = true,
     .help = "Write the HTML report of the table's first row to this file, or its trace to a `.jsonl` or `.msgpack` file."},

    {"dynamo-url", NULL, &type_url, AT(serve.fleet.dynamo.url), FOR_FLEET, .secret = true,
     .help = "Where a Dynamo frontend lists its workers, as in `http://host:8001`. It takes the place of `TAILGATE_ENGINES`."},
    {"dynamo-frontend", NULL, &type_url, AT(serve.fleet.dynamo.frontend), FOR_FLEET, .secret = true,
     .help = "Where Dynamo's frontend takes generations. By default, one port below `TAILGATE_DYNAMO_URL`."},
    {"dynamo-timeout", "40s", &setting_duration, AT(serve.fleet.dynamo.timeout_ns), FOR_FLEET, .min = MILLISECOND,
     .help = "How long to wait for Dynamo's list of workers, and how long to keep a worker that it no longer lists."},

    {"queue-timeout", "none", &setting_duration, AT(serve.trainer.queue_timeout_ns), FOR_SERVE, .zero_word = "none", .min = MILLISECOND,
     .help = "A request that has not started after this long gets a 503, so that its client can retry before its own timeout."},
    {"trainer-updates", "at_once", &setting_choice, AT(serve.trainer.updates), FOR_SERVE | FOR_DOCTOR, .choice = trainer_updates_name,
     .help = "Whether a trainer's own pause, update from disk and resume reach all engines at once, or become a rolling sync from a copy that tailgate keeps beside the checkpoint."},
    {"pause-warning", "5m", &setting_duration, AT(serve.trainer.pause_warning_ns), FOR_SERVE, .zero_word = "none", .min = MILLISECOND,
     .help = "The log warns, at this interval, while a trainer keeps admission closed."},

    {"modes", NULL, &type_rows, AT(sim.trainer.modes), FOR_SIM, .flag_only = true, .choice = sync_mode_name,
     .zero_word = "all",
     .help = "Compare these sync modes, separated by commas, instead of policies. Each of the next four flags does that too, for all modes."},
    {"train-time", NULL, &setting_duration, AT(sim.trainer.train_ns), FOR_SIM, .flag_only = true,
     .min = MILLISECOND, .max = SECOND * 3600 * 24, .help = "How long the trainer takes over a wave. By default `60s`."},
    {"transfer-time", NULL, &setting_duration, AT(sim.trainer.transfer_ns), FOR_SIM, .flag_only = true,
     .min = MILLISECOND, .max = 3600 * SECOND, .help = "How long a replica is out of service for new weights. By default `5s`."},
    {"look-ahead", NULL, &setting_count, AT(sim.trainer.look_ahead), FOR_SIM, .flag_only = true, .min = 1, .max = 16,
     .help = "Waves that the trainer sends ahead of the one that it waits for. By default 1. The first row always has none."},
    {"steps", NULL, &setting_count, AT(sim.trainer.training_steps), FOR_SIM, .flag_only = true, .min = 1, .max = 10000,
     .help = "Training steps that are measured. By default each wave of the input equally often, and at least 12."},
    {"groups-in-flight", NULL, &setting_count, AT(sim.trainer.groups_in_flight), FOR_SIM, .flag_only = true, .min = 1, .max = 65536,
     .help = "Compare policies under an asynchronous trainer that keeps so many groups in flight. `--modes` then names its one mode, by default `keep`."},
    {"batch-groups", NULL, &setting_count, AT(sim.trainer.batch_groups), FOR_SIM, .flag_only = true, .min = 1, .max = 65536,
     .help = "Finished groups that the asynchronous trainer takes for a step. By default a quarter of those in flight."},
    {"staleness-limit", NULL, &setting_count, AT(sim.trainer.staleness_limit), FOR_SIM, .flag_only = true, .min = 1, .max = 100000,
     .help = "The table gives the share of samples that are staler than so many versions. By default, the batches in flight."},

    {"version", NULL, &setting_text, AT(push.version), FOR_PUSH, .flag_only = true,
     .help = "The version that the weights get. It must be given."},
    {"mode", "drain", &setting_text, AT(push.mode), FOR_PUSH, .flag_only = true,
     .help = "What becomes of running requests: a mode of the sync."},
    {"stay", "off", &setting_choice, AT(push.stay), FOR_PUSH, .flag_only = true, .choice = toggle_name,
     .help = "Whether the command stays after a push by NCCL, to catch up engines that start later, until another version comes."},
#define SENDER_AT(field) AT(push.sender.field)
#define FOR_SENDING FOR_PUSH
#define FOR_LOADING (FOR_PUSH | FOR_DOCTOR)
#include "sync/sender/settings.inc"

    {"tokens", NULL, &setting_text, AT(replay.tokens), FOR_REPLAY, .flag_only = true,
     .help = "A JSONL file of the requests' own prompts and outputs. Forcing the outputs needs the vLLM plugin."},
    {"salt", "on", &setting_choice, AT(replay.salt), FOR_REPLAY, .flag_only = true, .choice = toggle_name,
     .help = "Whether prompts differ from those of every other run, so that no cache and no history knows them."},
    {"tool-time", "0s", &setting_duration, AT(replay.tool_ns), FOR_REPLAY, .flag_only = true, .max = 3600 * SECOND,
     .help = "From the end of one turn of an episode to the next, where the input gives no time."},
    {"table", "text", &setting_choice, AT(replay.as_json), FOR_REPLAY, .flag_only = true, .choice = sim_format_name,
     .help = "The form of the table."},

    {"plugin", NULL, &setting_text, AT(for_plugin), FOR_PLUGIN,
     .help = "Switches the plugin on: `all`, or some of `steps`, `profile` and `replay`, separated by commas."},
    {"plugin-engine", NULL, &type_url, AT(for_plugin), FOR_PLUGIN,
     .help = "This engine's URL, as the daemon has it. By default the daemon recognises the engine by a request that it runs."},
    {"plugin-every", "1", &setting_count, AT(for_plugin), FOR_PLUGIN, .min = 1,
     .help = "One model step in this many is reported."},

    {"log-level", "info", &setting_choice, AT(log_level), FOR_ALL, .choice = log_level_name,
     .help = "The lowest level that is logged."},
    {"log-format", "text", &setting_choice, AT(log_format), FOR_ALL, .choice = log_format_name,
     .help = "The form of log lines, which go to standard error."},
};
/* clang-format on */

const struct settings config_settings = {rows, COUNT_OF(rows)};

bool config_find_state_dir(struct config *config, struct error *error)
{
    static char path[PATH_MAX];
    const char *xdg = getenv("XDG_STATE_HOME"), *home = getenv("HOME");
    if (config->store.state_dir)
        return true;
    if (xdg && *xdg == '/')
        snprintf(path, sizeof path, "%s/tailgate", xdg);
    else if (home && *home)
        snprintf(path, sizeof path, "%s/.local/state/tailgate", home);
    else
        return FAIL(error, "set TAILGATE_STATE_DIR: neither XDG_STATE_HOME nor HOME says where state belongs");
    config->store.state_dir = path;
    return true;
}
