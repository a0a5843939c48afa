/* Lengths, and the fleet, from a trace dump. Both formats are read as JSON. */
#include "base/hash.h"
#include "base/json.h"
#include "sim/replay_fleet.h"
#include "sim/replay_input.h"
#include "trace/dump.h"

#include <inttypes.h>
#include <math.h>

#define TURNS_SEARCHED 8192
#define MAX_SEQUENCES 4096

struct scan {
    struct input *input;
    struct buf ends; /* a double for each turn: when it ended, or NaN once another has continued it */
    uint64_t line;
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

/* A trace names no conversations. A later turn is taken to continue the last sibling that ended before it came. */
static void find_forerunner(struct scan *scan, struct turn *turn, double queued)
{
    const struct turn *turns = input_turns(scan->input);
    double *ends = (double *)scan->ends.ptr;
    size_t count = input_count(scan->input);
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
    uint64_t scope = hash_str(json_get(record, "wave_serial"), hash_str(json_get(record, "instance"), 0));
    bool hinted = json_string_is(json_get(record, "predicted_by"), "hint");
    double ended = json_number_or(json_get(record, "ended"), NAN);
    struct turn turn = {
        .wave = label_of(input, json_get(record, "wave"), scope),
        .group = label_of(input, json_get(record, "group"), 0),
        .prompt_tokens = tokens_of(record, "prompt_tokens"),
        .output_tokens = tokens_of(record, "output_tokens") / width,
        .predicted_tokens = hinted ? tokens_of(record, "predicted_tokens") : 0,
        .max_tokens = tokens_of(record, "max_tokens"),
        .line = scan->line,
    };
    uint64_t serial = json_count_or(json_get(record, "serial"), 0);
    for (uint32_t i = 0; i < width; i++) {
        /* Records come in order of ending. Replayed in that order, the longest requests would always come last. */
        turn.sample = serial << 32 | (uint32_t)input_count(input);
        turn.number = 0;
        turn.group_order = serial;
        if (json_is_true(json_get(record, "later_turn")))
            find_forerunner(scan, &turn, json_number_or(json_get(record, "queued"), NAN));
        input_add(input, turn);
        if (turn.output_tokens)
            buf_add(&scan->ends, &ended, sizeof ended);
    }
}

static double seconds_of(struct str replica, const char *key)
{
    return json_number_or(json_get(replica, key), NAN) / (double)SECOND;
}

/* The last wave with a whole fleet wins: the daemon had learned the most by then. */
static void read_fleet(struct input *input, struct str record)
{
    struct buf fleet = {0};
    for (struct str rest = json_elements(json_get(record, "fleet")), replica; json_next(&rest, NULL, &replica);) {
        struct hardware hardware = {
            seconds_of(replica, "step_ns"),
            seconds_of(replica, "sequence_ns"),
            seconds_of(replica, "context_token_ns"),
            seconds_of(replica, "prefill_token_ns"),
            json_count_or(json_get(replica, "kv_tokens"), INT32_MAX),
            json_count_or(json_get(replica, "slots"), 0),
        };
        if (hardware_is_sound(&hardware))
            buf_add(&fleet, &hardware, sizeof hardware);
    }
    if (fleet.len >= input->fleet.len) {
        buf_free(&input->fleet);
        input->fleet = buf_take(&fleet);
    }
    buf_free(&fleet);
}

static bool read_record(struct scan *scan, struct str record, struct error *error)
{
    if (!store_check_format("the dump", json_number_or(json_get(record, "format"), TRACE_FORMAT), TRACE_FORMAT, error))
        return false;
    struct str kind = json_get(record, "kind");
    if (json_string_is(kind, "request"))
        read_request(scan, record);
    else if (json_string_is(kind, "wave"))
        read_fleet(scan->input, record);
    return true;
}

bool input_read_jsonl(struct input *input, struct str text, struct error *error)
{
    struct scan scan = {.input = input};
    bool sound = true;
    for (struct str line; sound && str_next(&text, '\n', &line);) {
        scan.line++;
        if (!str_trim(line).len || str_is(line, "\r"))
            continue;
        struct error cause;
        struct str record = json_parse(line, &cause);
        sound =
            record.ptr ? read_record(&scan, record, error) : FAIL(error, "line %" PRIu64 ": %s", scan.line, cause.text);
    }
    buf_free(&scan.ends);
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
    buf_free(&scan.ends);
    reader_close(reader);
    return result == READ_END;
}
