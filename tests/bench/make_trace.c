/* Writes a msgpack dump of an imagined run: the real scheduler and record encoders, over simulated replicas. */
#include "base/hash.h"
#include "base/settings.h"
#include "sim/offline/simulation.h"
#include "trace/record.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define FIRST_START 1767225600.0 /* 2026-01-01 */
#define CUT_ONE_IN 37            /* requests are stopped half way and placed again */

struct options {
    const char *output;
    uint32_t records, starts, waves, groups, siblings, replicas, kv_tokens, median_tokens, max_tokens;
    uint32_t sync_every, decision_every, estimate_every;
    uint64_t poll_ns;
    double spread, slowdown;
    int steps, hostile;
};

static const char *switch_name(int index)
{
    return (const char *[]){"off", "on", NULL}[index];
}

#define ROW(flag, fallback, type, field, ...)                                                                       \
    {                                                                                                               \
        flag, fallback, &setting_##type, offsetof(struct options, field), 1, .flag_only = true, .help = __VA_ARGS__ \
    }

static const struct setting rows[] = {
    ROW("output", "/dev/stdout", text, output, "The file to write."),
    ROW("records", "0", count, records, "Stop after this many records, in the middle of a wave; 0 for no limit."),
    ROW("starts", "1", count, starts, "Starts of the daemon."),
    ROW("waves", "3", count, waves, "Waves in each start."),
    ROW("groups", "32", count, groups, "Prompts in a wave.", .min = 1),
    ROW("siblings", "8", count, siblings, "Samples of each prompt.", .min = 1),
    ROW("replicas", "4", count, replicas, "Replicas.", .min = 1),
    ROW("kv-tokens", "385000", count, kv_tokens, "The KV memory of each."),
    ROW("median-tokens", "1500", count, median_tokens, "The median output."),
    ROW("max-tokens", "16384", count, max_tokens, "The longest output.", .min = 2),
    ROW("spread", "0.8", positive, spread, "The standard deviation of the logarithm of outputs."),
    ROW("slowdown", "1", positive, slowdown, "How many times slower the last replica is."),
    ROW("sync-every", "1", count, sync_every, "Waves between syncs; 0 for none."),
    ROW("decision-every", "0", count, decision_every, "Record one decision in so many; 0 for none."),
    ROW("estimate-every", "0", count, estimate_every, "Mark one token count in so many as estimated; 0 for none."),
    ROW("poll-interval", "1s", duration, poll_ns, "Between samples of the engines.", .min = MILLISECOND),
    ROW("steps", "on", choice, steps, "Step records.", .choice = switch_name),
    ROW("hostile", "off", choice, hostile, "Names with markup, quotes and formulas.", .choice = switch_name),
};

static const char *const hostile_names[] = {
    "</script><img src=x onerror=document.title='hacked'>",
    "=1+1",
    "a,\"b\"\r\nc",
    "<!--<script>",
    "@SUM(A1)",
    "/* script */ &amp; \\ \u6ce2",
};

struct call {
    struct job job;
    struct sequence sequence;
    uint32_t wanted_tokens;
    struct placement placements[2];
    size_t placement_count;
};

struct run {
    struct options options;
    FILE *file;
    struct buf record;
    uint64_t written, random, now_ns, next_poll_ns;
    struct sched *sched;
    struct record_context context;
    struct model *models;
    char **replica_names;
    char version[16];
};

static bool is_full(const struct run *run)
{
    return run->options.records && run->written == run->options.records;
}

static void write_record(struct run *run)
{
    if (!is_full(run))
        run->written += fwrite(run->record.ptr, run->record.len, 1, run->file);
    run->record.len = 0;
}

static bool is_due(uint64_t count, uint32_t every)
{
    return every && count % every == 0;
}

static char *make_name(const struct run *run, const char *prefix, uint32_t number)
{
    return mem_printf("%s%u", run->options.hostile ? hostile_names[number % COUNT_OF(hostile_names)] : prefix, number);
}

static const char *replica_name(void *arg, const struct replica *replica)
{
    return ((struct run *)arg)->replica_names[replica->id];
}

static double random_normal(uint64_t *state)
{
    double radius = sqrt(-2 * log(random_unit(state)));
    return radius * cos(2 * M_PI * random_unit(state));
}

static void write_step(struct run *run, const struct replica *replica, bool polled)
{
    if (!run->options.steps)
        return;
    struct step_record step = {.replica = replica, .version = run->version, .state = "ready", .polled = polled};
    record_step(&run->record, &run->context, run->now_ns, &step);
    write_record(run);
}

static void send_call(struct run *run, const struct decision *decision)
{
    struct call *call = CONTAINER_OF(decision->job, struct call, job);
    struct replica *replica = call->job.replica;
    uint32_t held = call->job.held_tokens;
    bool cut = !call->placement_count && is_due(call->job.serial, CUT_ONE_IN);
    call->sequence = (struct sequence){.prompt_tokens = call->job.spec.prompt_tokens + held,
                                       .wanted_tokens = cut ? call->wanted_tokens / 2 : call->wanted_tokens - held};
    call->placements[call->placement_count++] = (struct placement){
        replica, run->version, cut ? "cut" : "finished", run->now_ns, 0, call->sequence.wanted_tokens, false};
    model_advance(&run->models[replica->id], ns_to_seconds(run->now_ns));
    model_add(&run->models[replica->id], &call->sequence);
    if (is_due(call->job.serial, run->options.decision_every)) {
        record_decision(&run->record, &run->context, run->now_ns, decision);
        write_record(run);
    }
    write_step(run, replica, false);
}

static void end_call(struct run *run, struct call *call)
{
    struct placement *placement = &call->placements[call->placement_count - 1];
    placement->ended_ns = run->now_ns;
    if (call->job.held_tokens + placement->output_tokens < call->wanted_tokens) {
        sched_requeue(run->sched, run->now_ns, &call->job, call->sequence.wanted_tokens, REQUEUE_CUT);
    } else {
        bool truncated = call->wanted_tokens == run->options.max_tokens;
        char id[32];
        snprintf(id, sizeof id, "req-%llu", (unsigned long long)call->job.serial);
        sched_end(run->sched, run->now_ns, &call->job,
                  &(struct job_result){.ending = truncated ? JOB_TRUNCATED : JOB_FINISHED,
                                       .output_tokens = call->wanted_tokens});
        struct request_record request = {
            .job = &call->job,
            .id = id,
            .route = "/v1/completions",
            .placements = call->placements,
            .placement_count = call->placement_count,
            .status = 200,
            .finish_reason = truncated ? "length" : "stop",
            .prompt_tokens = call->job.spec.prompt_tokens,
            .output_tokens = call->wanted_tokens,
            .tokens_estimated = is_due(call->job.serial, run->options.estimate_every),
        };
        record_request(&run->record, &run->context, run->now_ns, &request);
        write_record(run);
    }
    write_step(run, placement->replica, false);
}

static void poll_replicas(struct run *run)
{
    for (uint32_t i = 0; i < run->options.replicas; i++) {
        struct model *model = &run->models[i];
        model_advance(model, ns_to_seconds(run->now_ns));
        struct replica_sample sample = simulation_read_gauges(model);
        sched_sample(run->sched, run->now_ns, run->sched->replicas[i], &sample);
        write_step(run, run->sched->replicas[i], true);
    }
    run->next_poll_ns = run->now_ns + run->options.poll_ns;
}

/* Moves the clock to the next thing that happens, and lets it happen. */
static void advance(struct run *run)
{
    struct model *first = NULL;
    double when = ns_to_seconds(run->next_poll_ns);
    for (struct model *model = run->models; model < run->models + run->options.replicas; model++) {
        double next = model->finished.count ? 0 : model_next_event(model);
        if (next < when) {
            when = next;
            first = model;
        }
    }
    run->now_ns = MAX(run->now_ns, (uint64_t)(when * 1e9));
    if (!first) {
        poll_replicas(run);
        return;
    }
    model_advance(first, when);
    for (struct sequence *sequence; (sequence = model_take_finished(first));)
        end_call(run, CONTAINER_OF(sequence, struct call, sequence));
}

static void submit_group(struct run *run, const char *wave, uint32_t group, struct call *calls)
{
    const struct options *options = &run->options;
    char *name = make_name(run, "prompt-", group);
    uint64_t of_prompt = (uint64_t)group << 32; /* a prompt is as hard in every wave, so that history helps */
    double difficulty = 0.9 * random_normal(&of_prompt);
    struct job_spec spec = {.prompt = str_from(name),
                            .wave = wave,
                            .group = name,
                            .width = 1,
                            .prompt_tokens = 100 + random_next(&of_prompt) % 400,
                            .max_tokens = options->max_tokens,
                            .resumable = true};
    for (struct call *call = calls; call < calls + options->siblings; call++) {
        double tokens =
            options->median_tokens * exp(options->spread * (difficulty + 0.45 * random_normal(&run->random)));
        call->wanted_tokens = (uint32_t)fmin(fmax(tokens, 2), options->max_tokens);
        sched_submit(run->sched, run->now_ns, &call->job, &spec);
    }
    free(name);
}

static void run_wave(struct run *run, uint32_t number)
{
    char *name = make_name(run, "step-", number);
    struct call *calls = mem_zalloc(sizeof *calls * run->options.groups * run->options.siblings);
    for (uint32_t group = 0; group < run->options.groups; group++)
        submit_group(run, name, group, calls + (size_t)group * run->options.siblings);
    for (struct decision decision;;) {
        if (!sched_next(run->sched, run->now_ns, &decision)) {
            advance(run);
        } else if (decision.kind == DECIDE_SEND) {
            send_call(run, &decision);
        } else {
            struct wave_summary summary =
                wave_stats_summarise(&decision.wave->stats, run->sched->replicas, run->sched->replica_count);
            record_wave(&run->record, &run->context, decision.wave, &summary, run->version, NULL);
            write_record(run);
            break;
        }
    }
    free(calls);
    free(name);
}

static void run_sync(struct run *run, uint32_t version)
{
    char previous[sizeof run->version];
    memcpy(previous, run->version, sizeof previous);
    snprintf(run->version, sizeof run->version, "%u", version);
    uint64_t began = run->now_ns, loaded = began + 3 * SECOND + random_next(&run->random) % SECOND;
    run->now_ns = loaded + 200 * MILLISECOND;
    const struct sync_phase_record phases[] = {{"transfer", began, loaded}, {"verify", loaded, run->now_ns}};
    struct sync_replica_record *replicas = mem_zalloc(sizeof *replicas * run->options.replicas);
    for (uint32_t i = 0; i < run->options.replicas; i++)
        replicas[i] = (struct sync_replica_record){run->replica_names[i], "updated", run->version, NULL};
    struct sync_record sync = {.version = run->version,
                               .previous_version = previous,
                               .method = "disk",
                               .mode = "drain",
                               .outcome = "committed",
                               .began_ns = began,
                               .closed_ns = run->now_ns - began,
                               .phases = phases,
                               .phase_count = COUNT_OF(phases),
                               .replicas = replicas,
                               .replica_count = run->options.replicas};
    record_sync(&run->record, &run->context, run->now_ns, &sync);
    write_record(run);
    free(replicas);
}

static void add_replica(struct run *run, uint32_t index)
{
    struct hardware hardware = hardware_preset(0);
    hardware.kv_tokens = run->options.kv_tokens;
    if (index == run->options.replicas - 1) {
        hardware.step_seconds *= run->options.slowdown;
        hardware.context_token_seconds *= run->options.slowdown;
    }
    model_init(&run->models[index], hardware);
    run->replica_names[index] = make_name(run, "http://engine-", index);
    sched_set_replica(
        run->sched, run->now_ns, sched_add_replica(run->sched),
        (struct replica_spec){
            .availability = REPLICA_OPEN, .lanes = 1, .slots = hardware.slots, .kv_tokens = hardware.kv_tokens});
}

static void run_daemon(struct run *run, uint32_t start)
{
    const struct options *options = &run->options;
    struct history history = {.capacity = 100000, .decay = 0.5};
    char *instance = mem_printf("start-%u", start);
    double unix_at_zero = start ? run->context.unix_at_zero + ns_to_seconds(run->now_ns) + 60 : FIRST_START;
    run->sched =
        sched_new(&(struct sched_options){.wave_max_requests = UINT32_MAX, .wave_gap_ns = SECOND}, &history, 0);
    run->context = (struct record_context){run->sched, instance, unix_at_zero, replica_name, run, NULL};
    run->now_ns = run->next_poll_ns = SECOND;
    memcpy(run->version, "0", 2);
    for (uint32_t i = 0; i < options->replicas; i++)
        add_replica(run, i);
    for (uint32_t done = 0; done < options->waves && !is_full(run);) {
        run_wave(run, done++);
        if (is_due(done, options->sync_every))
            run_sync(run, done);
    }
    for (uint32_t i = 0; i < options->replicas; i++) {
        model_free(&run->models[i]);
        free(run->replica_names[i]);
    }
    sched_free(run->sched);
    history_free(&history);
    free(instance);
}

int main(int argc, char **argv)
{
    (void)argc;
    const struct settings table = {rows, COUNT_OF(rows)};
    struct run run = {.random = UINT64_C(1) << 63};
    struct error error;
    if (!settings_load(table, 1, environ, argv + 1, &run.options, &error)) {
        settings_help(table, 1, &run.record);
        fprintf(stderr, "%s\n\n%s", error.text, buf_text(&run.record));
        buf_free(&run.record);
        return EXIT_FAILURE;
    }
    if (!(run.file = fopen(run.options.output, "wb"))) {
        perror(run.options.output);
        return EXIT_FAILURE;
    }
    run.models = mem_zalloc(sizeof *run.models * run.options.replicas);
    run.replica_names = mem_zalloc(sizeof *run.replica_names * run.options.replicas);
    for (uint32_t start = 0; start < run.options.starts; start++)
        run_daemon(&run, start);
    free(run.models);
    free(run.replica_names);
    buf_free(&run.record);
    bool failed = ferror(run.file);
    return fclose(run.file) || failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
