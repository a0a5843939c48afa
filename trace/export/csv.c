/* The csv format (RFC 4180), with a row for each record. A field that has no column goes into the last, `other`. */
#include "base/hash.h"
#include "base/json/write.h"
#include "trace/export/writer.h"
#include "trace/names.h"

#include <stdlib.h>

enum {
    REQUEST = 1 << RECORD_REQUEST,
    STEP = 1 << RECORD_STEP,
    WAVE = 1 << RECORD_WAVE,
    SYNC = 1 << RECORD_SYNC,
    DECISION = 1 << RECORD_DECISION,
    ALL = (1 << RECORD_KINDS) - 1,
};

/* A member of a map is named `map.member`. */
static const struct column {
    const char *name;
    unsigned kinds;
} columns[] = {
    {"format", ALL},
    {"kind", ALL},
    {"time", ALL},
    {"instance", ALL},
    {"id", REQUEST},
    {"serial", REQUEST | DECISION},
    {"wave", REQUEST | WAVE | DECISION},
    {"wave_serial", REQUEST | WAVE | DECISION},
    {"group", REQUEST | DECISION},
    {"replica", REQUEST | STEP | DECISION},
    {"version", REQUEST | STEP | WAVE | SYNC},
    {"version_observed", REQUEST},
    {"route", REQUEST},
    {"streamed", REQUEST},
    {"later_turn", REQUEST},
    {"sequences", REQUEST},
    {"queued", REQUEST},
    {"admitted", REQUEST},
    {"began", WAVE | SYNC},
    {"ended", REQUEST | WAVE | SYNC},
    {"prompt_tokens", REQUEST | WAVE},
    {"output_tokens", REQUEST | WAVE},
    {"tokens_estimated", REQUEST},
    {"max_tokens", REQUEST},
    {"predicted_tokens", REQUEST},
    {"predicted_by", REQUEST},
    {"finish_reason", REQUEST},
    {"status", REQUEST},
    {"redraws", REQUEST},
    {"choice", REQUEST},
    {"cuts", REQUEST | WAVE},
    {"whole_because", REQUEST},
    {"text_unrepaired", REQUEST},
    {"staleness", REQUEST},
    {"version_spans", REQUEST},
    {"placements", REQUEST},
    {"cause", STEP},
    {"state", STEP},
    {"in_flight", STEP},
    {"held", STEP},
    {"running", STEP},
    {"waiting", STEP},
    {"context_sum", STEP},
    {"context_min", STEP},
    {"context_max", STEP},
    {"generated_tokens", STEP},
    {"preemptions", STEP | WAVE},
    {"kv_usage", STEP},
    {"late_seconds", STEP},
    {"missed_polls", STEP},
    {"measured", STEP},
    {"waves", STEP},
    {"exact", STEP},
    {"step", STEP},
    {"seconds", STEP},
    {"prefill_requests", STEP},
    {"prefill_tokens", STEP},
    {"prefill_context", STEP},
    {"decode_requests", STEP},
    {"decode_tokens", STEP},
    {"decode_context", STEP},
    {"preempted", STEP},
    {"finished", STEP},
    {"slots", STEP},
    {"kv_tokens", STEP},
    {"revision", WAVE},
    {"policy", WAVE | DECISION},
    {"requests", WAVE},
    {"groups", WAVE},
    {"replicas", WAVE | SYNC},
    {"longest_tokens", WAVE},
    {"truncations", WAVE},
    {"unfinished", WAVE},
    {"wall_seconds", WAVE},
    {"lower_bound_seconds", WAVE},
    {"idle_replica_seconds", WAVE},
    {"tail_seconds", WAVE},
    {"imbalance", WAVE},
    {"prediction_error", WAVE},
    {"kv_full_seconds", WAVE},
    {"bound_by", WAVE},
    {"calibration", WAVE},
    {"fleet", WAVE},
    {"straggler.serial", WAVE},
    {"straggler.group", WAVE},
    {"straggler.replica", WAVE},
    {"straggler.output_tokens", WAVE},
    {"straggler.predicted_tokens", WAVE},
    {"straggler.queued_seconds", WAVE},
    {"straggler.run_seconds", WAVE},
    {"straggler.replica_slowdown", WAVE},
    {"previous_version", SYNC},
    {"method", SYNC},
    {"mode", SYNC},
    {"outcome", SYNC},
    {"error", SYNC},
    {"closed_seconds", SYNC},
    {"phases", SYNC},
    {"action", DECISION},
    {"cut_because", DECISION},
    {"chunk_tokens", DECISION},
    {"next_because", DECISION},
    {"rank_tokens", DECISION},
    {"placed_by", DECISION},
    {"candidates", DECISION},
    {"unjoined", REQUEST},
};

struct csv {
    const msgpack_object *cells[COUNT_OF(columns)]; /* of the row in hand; NULL for an empty one */
    size_t count;
    struct map cells_by_name;
    struct buf other, scratch;
};

/* Spreadsheets pass over leading blanks, and some take the full-width signs too. */
static bool looks_like_formula(struct str text)
{
    static const char *const wide_signs[] = {"\uff1d", "\uff0b", "\uff0d", "\uff20"};
    while (str_skip(&text, " "))
        continue;
    if (!text.len)
        return false;
    for (size_t i = 0; (unsigned char)text.ptr[0] >= 0x80 && i < COUNT_OF(wide_signs); i++)
        if (str_starts(text, wide_signs[i]))
            return true;
    return strchr("=+-@\t\r\n", text.ptr[0]);
}

/* Text is always quoted, since some locales split at semicolons or tabs. */
static void add_quoted(struct buf *out, struct str text)
{
    char *at = buf_reserve(out, 2 * text.len + 3);
    *at++ = '"';
    /* A leading apostrophe gets one too, so that a script can always undo this by dropping the first. */
    if (looks_like_formula(text) || (text.len && text.ptr[0] == '\''))
        *at++ = '\'';
    for (size_t i = 0; i < text.len; i++)
        if ((*at++ = text.ptr[i]) == '"')
            *at++ = '"';
    *at++ = '"';
    out->len = (size_t)(at - out->ptr);
}

static void add_cell(struct csv *csv, const msgpack_object *value, struct buf *out)
{
    struct str text = unpack_str(value);
    csv->scratch.len = 0;
    if (text.ptr && utf8_valid(text) && !memchr(text.ptr, 0, text.len)) {
        add_quoted(out, text);
    } else if (text.ptr) {
        buf_add_printable(&csv->scratch, text);
        add_quoted(out, buf_str(&csv->scratch));
    } else if (value->type == MSGPACK_OBJECT_ARRAY || value->type == MSGPACK_OBJECT_MAP) {
        dump_json_value(&csv->scratch, value);
        add_quoted(out, buf_str(&csv->scratch));
    } else if (value->type == MSGPACK_OBJECT_BOOLEAN || isfinite(unpack_number(value))) {
        dump_json_value(out, value);
    }
}

static void place(struct csv *csv, struct str name, const msgpack_object *value)
{
    if (value->type == MSGPACK_OBJECT_NIL)
        return;
    const msgpack_object **cell = map_get(&csv->cells_by_name, hash_str(name, 0));
    if (cell) {
        *cell = value;
        return;
    }
    buf_add_char(&csv->other, csv->other.len ? ',' : '{');
    json_quote(&csv->other, name);
    buf_add_char(&csv->other, ':');
    dump_json_value(&csv->other, value);
}

static void place_members(struct csv *csv, struct str name, msgpack_object_map map)
{
    for (uint32_t i = 0; i < map.size; i++) {
        csv->scratch.len = 0;
        buf_add_str(&csv->scratch, name_shorten(name, NAME_BYTES_KEPT));
        buf_add_char(&csv->scratch, '.');
        buf_add_str(&csv->scratch, unpack_str(&map.ptr[i].key));
        place(csv, buf_str(&csv->scratch), &map.ptr[i].val);
    }
}

static void add_row(void *state, const struct record *record, struct buf *out)
{
    struct csv *csv = state;
    msgpack_object_map fields = record->fields.via.map;
    for (uint32_t i = 0; i < fields.size; i++) {
        const msgpack_object *value = &fields.ptr[i].val;
        if (value->type == MSGPACK_OBJECT_MAP)
            place_members(csv, unpack_str(&fields.ptr[i].key), value->via.map);
        else
            place(csv, unpack_str(&fields.ptr[i].key), value);
    }
    for (size_t i = 0; i < csv->count; i++) {
        if (csv->cells[i])
            add_cell(csv, csv->cells[i], out);
        csv->cells[i] = NULL;
        buf_add_char(out, ',');
    }
    if (csv->other.len) {
        json_close_object(&csv->other);
        add_quoted(out, buf_str(&csv->other));
        csv->other.len = 0;
    }
    buf_add_text(out, "\r\n");
}

static void *begin_table(const struct dump_query *query, struct buf *out)
{
    struct csv *csv = mem_zalloc(sizeof *csv);
    for (size_t i = 0; i < COUNT_OF(columns); i++) {
        if (query->kinds && !(query->kinds & columns[i].kinds))
            continue;
        map_put(&csv->cells_by_name, hash_str(str_from(columns[i].name), 0), &csv->cells[csv->count++]);
        buf_printf(out, "%s,", columns[i].name);
    }
    buf_add_text(out, "other\r\n");
    return csv;
}

static void free_table(void *state)
{
    struct csv *csv = state;
    map_free(&csv->cells_by_name);
    buf_free(&csv->other);
    buf_free(&csv->scratch);
    free(csv);
}

const struct dump_writer dump_csv = {
    .name = "csv", .content_type = "text/csv; charset=utf-8", .begin = begin_table, .add = add_row, .free = free_table};
