/*
 * Chrome's JSON trace format, which Perfetto opens. Each replica is a process. Slices are async begin and end pairs,
 * the one sort that may overlap. A viewer gathers them into a track by the outer slice's name, so that name is fixed
 * and what varies is in the arguments or in an inner slice.
 */
#include "base/json/write.h"
#include "trace/export/writer.h"
#include "trace/names.h"

#include <stdlib.h>

#define REPLICAS_KEPT 4096

enum { PID_WAVES = 1, PID_SYNCS, PID_FIRST_REPLICA };

enum source { MEASURED, ESTIMATED, EXACT, SOURCES };

/* A viewer calls a track "name unit". Each source has its own, as estimates may be far off and exact steps are late. */
static const struct counter {
    const char *field, *names[SOURCES], *unit;
    double scale;
} counters[] = {
    {"running", {"running", "estimated running", "exact running"}, "requests", 1},
    {"waiting", {"waiting", "estimated waiting", "exact waiting"}, "requests", 1},
    {"context_sum", {"context", "estimated context", "exact context"}, "tokens", 1},
    {"kv_usage", {"KV", "estimated KV", "exact KV"}, "percent", 100},
};

static const struct counter held_counter = {"held", {"held"}, "requests", 1};

struct level {
    bool known;
    double value;
};

struct perfetto {
    struct names replicas;
    uint64_t last_slice;
    struct level held, levels[REPLICAS_KEPT + 1][COUNT_OF(counters)][SOURCES];
};

struct slice {
    const char *category;
    uint32_t pid;
    uint64_t id;
};

static void name_process(struct buf *out, uint32_t pid, struct str name)
{
    buf_printf(out, "{\"ph\":\"M\",\"pid\":%u,\"tid\":%u,\"name\":\"process_name\",\"args\":{", pid, pid);
    json_put_str(out, "name", name);
    buf_printf(out, "}},\n{\"ph\":\"M\",\"pid\":%u,\"tid\":%u,\"name\":\"process_sort_index\",", pid, pid);
    buf_printf(out, "\"args\":{\"sort_index\":%u}}", pid);
}

static uint32_t replica_pid(struct perfetto *p, const msgpack_object *map, struct buf *out)
{
    size_t known = p->replicas.list.count;
    const struct name *name = names_add(&p->replicas, field_str(map, "replica"), REPLICAS_KEPT);
    if (name->index == known) {
        buf_add_text(out, ",\n");
        name_process(out, PID_FIRST_REPLICA + name->index, buf_str(&name->text));
    }
    return PID_FIRST_REPLICA + name->index;
}

static void open_event(struct buf *out, char phase, uint32_t pid, struct str name, double time)
{
    buf_add_text(out, ",\n{\"ph\":\"");
    buf_add_char(out, phase);
    buf_add_text(out, "\",\"pid\":");
    buf_add_u64(out, pid);
    buf_add_text(out, ",\"tid\":");
    buf_add_u64(out, pid);
    buf_add_text(out, ",\"ts\":");
    buf_add_i64(out, llround(time * 1e6));
    buf_add_text(out, ",\"name\":");
    json_quote(out, name);
}

static void open_edge(struct buf *out, char phase, struct slice slice, struct str name, double time)
{
    open_event(out, phase, slice.pid, name, time);
    buf_add_text(out, ",\"cat\":\"");
    buf_add_text(out, slice.category);
    buf_add_text(out, "\",\"id2\":{\"local\":\"0x"); /* any digits will do, so long as they differ */
    buf_add_u64(out, slice.id);
    buf_add_text(out, "\"}");
}

static void add_edge(struct buf *out, char phase, struct slice slice, struct str name, double time)
{
    open_edge(out, phase, slice, name, time);
    json_close_object(out);
}

static void put_fields(struct buf *out, const msgpack_object *map, const char *const *keys)
{
    for (; *keys; keys++) {
        const msgpack_object *value = unpack_get(map, *keys);
        if (value && value->type != MSGPACK_OBJECT_NIL) {
            json_key(out, *keys);
            dump_json_value(out, value);
        }
    }
}

/* Closes the event, with the whole record as its arguments. */
static void close_with_record(struct buf *out, const msgpack_object *fields)
{
    json_key(out, "args");
    dump_json_value(out, fields);
    json_close_object(out);
}

static void add_instant(struct perfetto *p, const msgpack_object *fields, struct str name, struct buf *out)
{
    double time = field_time(fields, "time");
    if (isnan(time))
        return;
    open_event(out, 'i', replica_pid(p, fields, out), name, time);
    json_put_text(out, "s", "p");
    close_with_record(out, fields);
}

/* The tool that a turn waited for ran until the turn arrived. */
static void add_tool(struct perfetto *p, const msgpack_object *fields, struct buf *out)
{
    static const char *const of_turn[] = {"wave", "group", "episode", "session", "turn", "evaluation", NULL};
    double ended = field_time(fields, "queued"), began = ended - field_number(fields, "tool_seconds");
    if (!(began >= 0 && began <= ended))
        return;
    struct slice slice = {"tool", PID_WAVES, ++p->last_slice};
    open_edge(out, 'b', slice, STR("tool"), began);
    json_open_object(out, "args");
    put_fields(out, fields, of_turn);
    buf_add_text(out, "}}");
    add_edge(out, 'e', slice, STR("tool"), ended);
}

static void add_request(struct perfetto *p, const msgpack_object *fields, struct buf *out)
{
    static const char *const of_request[] = {"serial",
                                             "wave",
                                             "group",
                                             "evaluation",
                                             "episode",
                                             "session",
                                             "turn",
                                             "tool_seconds",
                                             "prompt_tokens",
                                             "cached_tokens",
                                             "predicted_tokens",
                                             "tokens_estimated",
                                             "finish_reason",
                                             NULL};
    static const char *const of_placement[] = {"output_tokens", "version", "outcome", NULL};
    msgpack_object_array placements = field_array(fields, "placements");
    add_tool(p, fields, out);
    if (!placements.size)
        add_instant(p, fields, STR("never placed"), out);
    for (uint32_t i = 0; i < placements.size; i++) {
        const msgpack_object *placement = &placements.ptr[i];
        double sent = field_time(placement, "sent"), ended = field_time(placement, "ended");
        if (!(sent <= ended))
            continue;
        struct slice slice = {"request", replica_pid(p, placement, out), ++p->last_slice};
        open_edge(out, 'b', slice, STR("request"), sent);
        json_open_object(out, "args");
        put_fields(out, fields, of_request);
        put_fields(out, placement, of_placement);
        buf_add_text(out, "}}");
        add_edge(out, 'e', slice, STR("request"), ended);
    }
}

/* A counter keeps its value until the next event, so only changes are written. */
static void count(struct buf *out, uint32_t pid, const struct counter *counter, enum source source, struct level *level,
                  const msgpack_object *fields, double time)
{
    double value = field_number(fields, counter->field) * counter->scale;
    if (!isfinite(value) || (level->known && level->value == value))
        return;
    *level = (struct level){true, value};
    open_event(out, 'C', pid, str_from(counter->names[source]), time);
    buf_add_text(out, ",\"args\":{");
    json_put_number(out, counter->unit, value);
    buf_add_text(out, "}}");
}

static void add_model_step(struct perfetto *p, const msgpack_object *fields, uint32_t pid, double ended,
                           struct buf *out)
{
    double began = ended - field_number(fields, "seconds");
    if (!(began >= 0 && began <= ended))
        return;
    struct slice slice = {"step", pid, ++p->last_slice};
    open_edge(out, 'b', slice, STR("model step"), began);
    close_with_record(out, fields);
    add_edge(out, 'e', slice, STR("model step"), ended);
}

static void add_step(struct perfetto *p, const msgpack_object *fields, struct buf *out)
{
    double time = field_time(fields, "time");
    if (isnan(time))
        return;
    uint32_t pid = replica_pid(p, fields, out);
    msgpack_object_array measured = field_array(fields, "measured");
    bool exact = field_is_true(fields, "exact");
    if (exact)
        add_model_step(p, fields, pid, time, out);
    for (size_t i = 0; i < COUNT_OF(counters); i++) {
        enum source source = exact ? EXACT : texts_include(measured, counters[i].field) ? MEASURED : ESTIMATED;
        count(out, pid, &counters[i], source, &p->levels[pid - PID_FIRST_REPLICA][i][source], fields, time);
    }
    count(out, PID_WAVES, &held_counter, MEASURED, &p->held, fields, time);
}

static void add_inner(struct buf *out, struct slice slice, struct str name, double began, double ended)
{
    add_edge(out, 'b', slice, name.len ? name : STR("(no name)"), began);
    add_edge(out, 'e', slice, name.len ? name : STR("(no name)"), ended);
}

/* A wave holds one slice that shows its name, and a sync holds its phases. */
static void add_span(struct perfetto *p, const msgpack_object *fields, int kind, struct buf *out)
{
    double began = field_time(fields, "began"), ended = field_time(fields, "ended");
    if (!(began <= ended))
        return;
    struct slice slice = {record_kind_name(kind), kind == RECORD_WAVE ? PID_WAVES : PID_SYNCS, ++p->last_slice};
    struct str track = field_is_true(fields, "evaluation") ? STR("evaluation") : str_from(slice.category);
    open_edge(out, 'b', slice, track, began);
    close_with_record(out, fields);
    if (kind == RECORD_WAVE)
        add_inner(out, slice, field_str(fields, "wave"), began, ended);
    msgpack_object_array phases = field_array(fields, "phases");
    double reached = began;
    for (uint32_t i = 0; i < phases.size; i++) {
        double from = field_time(&phases.ptr[i], "began"), to = from + field_number(&phases.ptr[i], "seconds");
        if (!(from <= to))
            continue;
        from = fmin(fmax(from, reached), ended); /* slices that share an id must nest, in spite of rounding */
        reached = fmin(fmax(to, from), ended);
        add_inner(out, slice, field_str(&phases.ptr[i], "name"), from, reached);
    }
    add_edge(out, 'e', slice, track, ended);
}

static void add_events(void *state, const struct record *record, struct buf *out)
{
    int kind = record_kind_of(record);
    if (kind == RECORD_REQUEST)
        add_request(state, &record->fields, out);
    else if (kind == RECORD_STEP)
        add_step(state, &record->fields, out);
    else if (kind == RECORD_WAVE || kind == RECORD_SYNC)
        add_span(state, &record->fields, kind, out);
    else if (kind == RECORD_DECISION)
        add_instant(state, &record->fields, STR("decision"), out);
}

static void *begin_trace(const struct dump_query *query, struct buf *out)
{
    (void)query;
    buf_add_text(out, "{\"traceEvents\":[\n");
    name_process(out, PID_WAVES, STR("Waves"));
    buf_add_text(out, ",\n");
    name_process(out, PID_SYNCS, STR("Syncs"));
    return mem_zalloc(sizeof(struct perfetto));
}

static void end_trace(void *state, struct buf *out)
{
    (void)state;
    buf_add_text(out, "\n],\"displayTimeUnit\":\"ms\"}\n");
}

static void free_trace(void *state)
{
    struct perfetto *p = state;
    names_free(&p->replicas);
    free(p);
}

const struct dump_writer dump_perfetto = {.name = "perfetto",
                                          .content_type = "application/json",
                                          .begin = begin_trace,
                                          .add = add_events,
                                          .end = end_trace,
                                          .free = free_trace};
