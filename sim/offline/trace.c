/* Lengths, and the fleet, from a trace dump. Both formats are read as JSON. */
#include "base/json/json.h"
#include "base/log.h"
#include "engines/stamp.h"
#include "sim/offline/fleet.h"
#include "sim/offline/load.h"
#include "sim/offline/step_fit.h"
#include "sim/offline/table.h"
#include "trace/export/dump.h"

#include <inttypes.h>
#include <math.h>

#define TURNS_SEARCHED 8192
#define MAX_SEQUENCES 4096

typedef VEC(uint64_t) name_vec; /* hashes of names */

struct scan {
    struct input *input;
    VEC(double) ends;    /* for each turn, when it ended, or NaN if no guess may continue it */
    struct map episodes; /* It finds a copy of each episode's latest turn. */
    uint64_t line;
    name_vec members;    /* the replicas of the fleet */
    uint64_t instance;   /* the hash of the daemon's start that the fleet is from */
    struct map by_name;  /* finds the members of `watched` */
    struct list watched; /* in order of appearance */
};

/* A replica with exact steps. */
struct watched {
    struct link link;
    uint64_t name, instance;
    struct hardware hardware;
    VEC(struct exact_step) steps;
};

static const struct label *label_of(struct input *input, struct str value, uint64_t scope)
{
    struct buf text = {0};
    if (!json_decode(value, &text))
        buf_add_str(&text, value);
    const struct label *label = input_label(input, buf_str(&text), scope);
    buf_free(&text);
    return label;
}

static const struct label *wave_of(struct input *input, struct str record)
{
    uint64_t scope = hash_str(json_get(record, "wave_serial"), hash_str(json_get(record, "instance"), 0));
    return label_of(input, json_get(record, "wave"), scope);
}

/* A later turn that names no episode is taken to continue the last sibling that ended before it came. */
static void find_forerunner(struct scan *scan, struct turn *turn, double queued)
{
    const struct turn *turns = scan->input->turns.items;
    double *ends = scan->ends.items;
    size_t count = scan->input->turns.count;
    for (size_t i = count; ends && i-- > count - MIN(count, TURNS_SEARCHED);) {
        if (turns[i].wave == turn->wave && turns[i].group == turn->group && ends[i] <= queued &&
            turns[i].prompt_tokens < turn->prompt_tokens) {
            turn->sample = turns[i].sample;
            turn->number = turns[i].number + 1;
            ends[i] = NAN;
            return;
        }
    }
}

/* Adds a turn to its episode, which stays in the wave and the group where it began. */
static bool add_to_episode(struct scan *scan, struct turn turn, struct str record)
{
    uint64_t key = hash_str(json_get(record, "episode"), hash_str(json_get(record, "instance"), 0));
    struct turn *latest = map_get(&scan->episodes, key);
    double tool_seconds = json_number_or(json_get(record, "tool_seconds"), NAN);
    if (latest && json_count_or(json_get(record, "turn"), 0)) {
        turn.wave = latest->wave;
        turn.group = latest->group;
        turn.sample = latest->sample;
        turn.number = latest->number + 1;
        turn.has_tool_time = tool_seconds >= 0;
        turn.tool_ns = turn.has_tool_time ? (uint64_t)(fmin(tool_seconds, INPUT_MAX_TOOL_SECONDS) * SECOND) : 0;
    }
    if (!input_add(scan->input, turn))
        return false;
    if (!latest)
        map_put(&scan->episodes, key, latest = mem_zalloc(sizeof *latest));
    *latest = turn;
    return true;
}

static uint32_t tokens_of(struct str record, const char *key)
{
    uint32_t tokens = json_count_or(json_get(record, key), 0);
    return MIN(tokens, INPUT_MAX_TOKENS);
}

static void read_request(struct scan *scan, struct str record)
{
    struct input *input = scan->input;
    uint32_t width = json_count_or(json_get(record, "sequences"), 1);
    width = MAX(MIN(width, MAX_SEQUENCES), 1);
    bool hinted = json_string_is(json_get(record, "predicted_by"), "hint");
    bool in_episode = width == 1 && json_given(json_get(record, "episode"));
    double ended = in_episode ? NAN : json_number_or(json_get(record, "ended"), NAN);
    struct turn turn = {
        .wave = wave_of(input, record),
        .group = label_of(input, json_get(record, "group"), 0),
        .prompt_tokens = tokens_of(record, "prompt_tokens"),
        .output_tokens = tokens_of(record, "output_tokens") / width,
        .predicted_tokens = hinted ? tokens_of(record, "predicted_tokens") : 0,
        .max_tokens = tokens_of(record, "max_tokens"),
        .line = scan->line,
        .evaluation = json_is_true(json_get(record, "evaluation")),
    };
    uint64_t serial = json_count_or(json_get(record, "serial"), 0);
    for (uint32_t i = 0; i < width; i++) {
        /* Records come in order of ending. Sent in that order, the longest requests would always come last. */
        turn.sample = serial << 32 | (uint32_t)input->turns.count;
        turn.number = 0;
        turn.group_order = serial;
        turn.request_key = trace_request_key(json_get(record, "id"), json_count_or(json_get(record, "choice"), 0) + i);
        if (!in_episode && json_is_true(json_get(record, "later_turn")))
            find_forerunner(scan, &turn, json_number_or(json_get(record, "queued"), NAN));
        if (in_episode ? add_to_episode(scan, turn, record) : input_add(input, turn))
            VEC_ADD(&scan->ends, ended);
    }
}

static double seconds_of(struct str replica, const char *key)
{
    return json_number_or(json_get(replica, key), NAN) / (double)SECOND;
}

/* The last wave with a whole fleet wins: the daemon had learned the most by then. */
static void read_fleet(struct scan *scan, struct str record)
{
    struct input *input = scan->input;
    hardware_vec fleet = {0};
    name_vec members = {0};
    for (struct str rest = json_elements(json_get(record, "fleet")), replica; json_next(&rest, NULL, &replica);) {
        /* The record's costs are those of one token, and already hold what it takes to check the drafts. */
        double tokens = json_number_or(json_get(replica, "tokens_per_step"), 1);
        struct hardware hardware = {
            tokens * seconds_of(replica, "step_ns"),
            tokens * seconds_of(replica, "sequence_ns"),
            tokens * seconds_of(replica, "context_token_ns"),
            seconds_of(replica, "prefill_token_ns"),
            json_count_or(json_get(replica, "kv_tokens"), INT32_MAX),
            json_count_or(json_get(replica, "slots"), 0),
            {0, 0},
        };
        if (drafting_set(&hardware.drafting, tokens, 0, ERROR_IGNORED) && hardware_is_sound(&hardware)) {
            VEC_ADD(&fleet, hardware);
            VEC_ADD(&members, hash_str(json_get(replica, "replica"), 0));
        }
    }
    if (fleet.count < input->fleet.count) {
        VEC_FREE(&fleet);
        VEC_FREE(&members);
        return;
    }
    VEC_FREE(&input->fleet);
    VEC_FREE(&scan->members);
    input->fleet = fleet;
    scan->members = members;
    scan->instance = hash_str(json_get(record, "instance"), 0);
}

/* Each record covers the latest outputs, so the last one counts. */
static void read_drafts(struct recorded_drafts *drafts, struct str replays)
{
    if (!json_count_or(json_get(replays, "samples"), 0))
        return;
    *drafts = (struct recorded_drafts){.samples = json_count_or(json_get(replays, "samples"), 0),
                                       .slots = json_count_or(json_get(replays, "slots"), 0)};
    stamp_copy(json_get(replays, "engine"), drafts->engine, sizeof drafts->engine);
    stamp_copy(json_get(replays, "release"), drafts->release, sizeof drafts->release);
    struct str rest = json_elements(json_get(replays, "tokens_per_step")), tokens;
    for (size_t i = 0; i < DRAFT_DEPTHS && json_next(&rest, NULL, &tokens); i++)
        drafts->tokens_per_step[i] = json_number_or(tokens, 0);
}

/* A wave that a later turn reopened has several records, of which the last counts. */
static void read_wave(struct scan *scan, struct str record)
{
    struct input *input = scan->input;
    read_fleet(scan, record);
    read_drafts(&input->drafts, json_get(record, "speculation"));
    uint64_t order = wave_of(input, record)->order;
    struct recorded_wave *wave = map_get(&input->recorded_waves, order);
    if (!wave) {
        wave = mem_zalloc(sizeof *wave);
        map_put(&input->recorded_waves, order, wave);
    }
    *wave = (struct recorded_wave){json_number_or(json_get(record, "wall_seconds"), NAN), -1};
    for (int row = 0; table_row_name(row); row++)
        if (json_string_is(json_get(record, "policy"), table_row_name(row)))
            wave->policy = row;
}

static float amount_of(struct str record, const char *key)
{
    double amount = json_number_or(json_get(record, key), NAN);
    return amount >= 0 && amount < 1e15 ? (float)amount : NAN;
}

static void read_exact_step(struct scan *scan, struct str record)
{
    struct exact_step step = {amount_of(record, "seconds"), amount_of(record, "decode_requests"),
                              amount_of(record, "decode_context"), amount_of(record, "prefill_tokens")};
    if (!(step.seconds > 0) || isnan(step.decode_requests + step.decode_context + step.prefill_tokens))
        return;
    uint64_t name = hash_str(json_get(record, "replica"), 0);
    struct watched *replica = map_get(&scan->by_name, name);
    if (!replica) {
        replica = mem_zalloc(sizeof *replica);
        replica->name = name;
        map_put(&scan->by_name, name, replica);
        list_append(&scan->watched, &replica->link);
    }
    VEC_ADD(&replica->steps, step);
    replica->instance = hash_str(json_get(record, "instance"), 0);
    replica->hardware.kv_tokens = json_count_or(json_get(record, "kv_tokens"), INT32_MAX);
    replica->hardware.slots = json_count_or(json_get(record, "slots"), 0);
    if (!scan->members.count)
        scan->instance = replica->instance;
}

/* Costs fitted to exact steps replace the daemon's estimates. A replica without an estimate joins the fleet. */
static bool take_fit(struct scan *scan, struct watched *replica)
{
    size_t steps = replica->steps.count, count = scan->members.count, at = 0;
    while (at < count && scan->members.items[at] != replica->name)
        at++;
    if (steps < STEPS_FOR_A_FIT || (at == count && replica->instance != scan->instance))
        return false;
    struct hardware *known = at < count ? &scan->input->fleet.items[at] : NULL;
    struct hardware hardware = known ? *known : replica->hardware;
    step_fit(replica->steps.items, steps, &hardware);
    if (!hardware_is_sound(&hardware)) {
        log_warn("a replica's exact steps are too slow for the simulator's model, or lack its slots, and are left out");
        return false;
    }
    if (known)
        *known = hardware;
    else
        VEC_ADD(&scan->input->fleet, hardware);
    return true;
}

static void end_scan(struct scan *scan)
{
    size_t fitted = 0;
    LIST_FOR_EACH (replica, &scan->watched, struct watched, link) {
        fitted += take_fit(scan, replica);
        VEC_FREE(&replica->steps);
    }
    if (fitted)
        log_info("the costs of %zu of the dump's %zu replicas are fitted to exact steps", fitted,
                 scan->input->fleet.count);
    map_free_with_values(&scan->by_name);
    map_free_with_values(&scan->episodes);
    VEC_FREE(&scan->members);
    VEC_FREE(&scan->ends);
}

static bool read_record(struct scan *scan, struct str record, struct error *error)
{
    if (!store_check_format("the dump", json_number_or(json_get(record, "format"), TRACE_FORMAT), TRACE_FORMAT, error))
        return false;
    struct str kind = json_get(record, "kind");
    if (json_string_is(kind, "request"))
        read_request(scan, record);
    else if (json_string_is(kind, "wave"))
        read_wave(scan, record);
    else if (json_string_is(kind, "step") && json_is_true(json_get(record, "exact")))
        read_exact_step(scan, record);
    return true;
}

bool input_read_jsonl(struct input *input, struct str text, struct error *error)
{
    struct scan scan = {.input = input};
    bool sound = true;
    for (struct str line; sound && str_next(&text, '\n', &line);) {
        scan.line++;
        if (!str_trim(line).len)
            continue;
        struct error cause;
        struct str record = json_parse(line, &cause);
        sound =
            record.ptr ? read_record(&scan, record, error) : FAIL(error, "line %" PRIu64 ": %s", scan.line, cause.text);
    }
    end_scan(&scan);
    return sound;
}

bool input_read_msgpack(struct input *input, const char *path, struct error *error)
{
    struct reader *reader = reader_open_file(path, error);
    if (!reader)
        return false;
    struct scan scan = {.input = input};
    struct buf json = {0};
    struct record record;
    enum read_result result;
    while ((result = reader_next(reader, &record, error)) == READ_RECORD) {
        scan.line++;
        json.len = 0;
        dump_json_value(&json, &record.fields);
        if (!read_record(&scan, buf_str(&json), error))
            break;
    }
    buf_free(&json);
    end_scan(&scan);
    reader_close(reader);
    return result == READ_END;
}
