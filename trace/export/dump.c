/*
 * A wave that a later turn revives is recorded again, with a higher `revision`. So that a dump has one record for each
 * wave, it holds the latest wave records back, and lets a revision replace its forerunner.
 */
#include "trace/export/dump.h"

#include "base/hash.h"
#include "trace/export/writer.h"

#include <stdlib.h>

#define PIECE_BYTES (256 * KIB)
#define PIECE_RECORDS 4096
#define WAVES_HELD 64

static const struct dump_writer *const writers[] = {&dump_jsonl, &dump_csv, &dump_msgpack, &dump_perfetto, &dump_html};

struct held_wave {
    uint64_t identity;
    struct buf bytes;
};

struct dump {
    struct reader *reader;
    const struct dump_query *query;
    const struct dump_writer *writer;
    void *state;
    bool begun;
    VEC(struct held_wave) held; /* oldest first */
};

const char *dump_format_name(int format)
{
    return (size_t)format < COUNT_OF(writers) ? writers[format]->name : NULL;
}

const char *dump_content_type(int format)
{
    return writers[format]->content_type;
}

struct dump *dump_new(struct reader *reader, const struct dump_query *query)
{
    struct dump *dump = mem_zalloc(sizeof *dump);
    *dump = (struct dump){.reader = reader, .query = query, .writer = writers[query->format]};
    return dump;
}

void dump_free(struct dump *dump)
{
    if (!dump)
        return;
    if (dump->begun && dump->writer->free)
        dump->writer->free(dump->state);
    VEC_FOR_EACH (wave, &dump->held)
        buf_free(&wave->bytes);
    VEC_FREE(&dump->held);
    free(dump);
}

static void forget_wave(struct dump *dump, size_t index)
{
    buf_free(&dump->held.items[index].bytes);
    VEC_REMOVE(&dump->held, index);
}

static void release_oldest_wave(struct dump *dump, struct buf *out)
{
    struct record record = {.bytes = buf_str(&dump->held.items[0].bytes)};
    struct str rest = record.bytes;
    msgpack_zone zone;
    if (!msgpack_zone_init(&zone, 4 * KIB))
        abort();
    if (unpack_next(&rest, &zone, &record.fields) == UNPACK_OK)
        dump->writer->add(dump->state, &record, out);
    msgpack_zone_destroy(&zone);
    forget_wave(dump, 0);
}

static void hold_wave(struct dump *dump, const struct record *record, struct buf *out)
{
    double serial = field_number(&record->fields, "wave_serial");
    uint64_t identity = hash_str(field_str(&record->fields, "instance"), 0);
    identity = hash_str((struct str){(const char *)&serial, sizeof serial}, identity);
    for (size_t i = 0; i < dump->held.count; i++)
        if (dump->held.items[i].identity == identity)
            forget_wave(dump, i);
    if (dump->held.count == WAVES_HELD)
        release_oldest_wave(dump, out);
    struct held_wave *held = VEC_ADD(&dump->held, (struct held_wave){.identity = identity});
    buf_add_str(&held->bytes, record->bytes);
}

/* True if the record's `field` is `name`, or if an element of its `list` is, or has such a field. */
static bool mentions(const msgpack_object *fields, const char *field, const char *list, const char *name)
{
    struct str own = field_str(fields, field);
    if (own.ptr && str_is(own, name))
        return true;
    msgpack_object_array array = field_array(fields, list);
    for (uint32_t i = 0; i < array.size; i++) {
        const msgpack_object *item = &array.ptr[i];
        if (str_is(unpack_str(item->type == MSGPACK_OBJECT_MAP ? unpack_get(item, field) : item), name))
            return true;
    }
    return false;
}

static bool matches(const struct dump_query *query, const struct record *record)
{
    const msgpack_object *fields = &record->fields;
    if (query->kinds && (record_kind_of(record) < 0 || !(query->kinds >> record_kind_of(record) & 1)))
        return false;
    if (query->since || query->until) {
        double time = field_number(fields, "time");
        if (time < query->since || (query->until && time > query->until))
            return false;
    }
    if (query->wave && !mentions(fields, "wave", "waves", query->wave))
        return false;
    return !query->replica ||
           mentions(fields, "replica", record_kind_of(record) == RECORD_SYNC ? "replicas" : "placements",
                    query->replica);
}

enum dump_progress dump_next(struct dump *dump, struct buf *out, struct error *error)
{
    size_t limit = out->len + PIECE_BYTES;
    if (!dump->begun && dump->writer->begin)
        dump->state = dump->writer->begin(dump->query, out);
    dump->begun = true;
    for (int count = 0; count < PIECE_RECORDS && out->len < limit; count++) {
        struct record record;
        enum read_result result = reader_next(dump->reader, &record, error);
        if (result == READ_FAILED)
            return DUMP_FAILED;
        if (result == READ_END) {
            while (dump->held.count)
                release_oldest_wave(dump, out);
            if (dump->writer->end)
                dump->writer->end(dump->state, out);
            return DUMP_DONE;
        }
        if (!matches(dump->query, &record))
            continue;
        if (record_kind_of(&record) == RECORD_WAVE)
            hold_wave(dump, &record, out);
        else
            dump->writer->add(dump->state, &record, out);
    }
    return DUMP_MORE;
}
