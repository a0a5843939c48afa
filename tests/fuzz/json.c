/* The scanner says the same of a text in pieces or whole, with vectors or without; skimming agrees on what is valid. */
#include "base/json/json.h"
#include "base/hash.h"
#include "tests/fuzz/fuzz.h"
#include "trace/transcode.h"

static const struct json_path inner[] = {{"a", 3, NULL}, {JSON_EACH, 4, NULL}, {0}};
static const struct json_path members[] = {{"a", 1, inner}, {JSON_OTHERS, 2, NULL}, {0}};
static const struct json_path root = {"", 5, members};

static void on_found(void *arg, int tag, struct str text, struct json_span span)
{
    uint64_t *digest = arg;
    assert(span.start < span.end && span.end <= text.len);
    *digest = hash_str((struct str){(const char *)&span, sizeof span}, *digest + (uint64_t)tag);
}

/* 0 if it is refused. */
static uint64_t scan(struct str text, size_t piece, bool vectors, bool skims)
{
    struct json_scanner scanner;
    uint64_t digest = 1;
    json_use_vectors(vectors);
    json_scan_start(&scanner, &root, on_found, &digest);
    scanner.skims = skims;
    for (size_t length = piece; length < text.len; length += piece)
        json_scan(&scanner, str_slice(text, 0, length), false);
    return json_scan(&scanner, text, true) ? digest : 0;
}

/* NOLINTNEXTLINE(misc-no-recursion): `depth` bounds it. */
static void walk(struct str value, int depth)
{
    struct str key, member;
    int64_t number;
    free(json_string_dup(value));
    json_to_i64(value, &number);
    json_get(value, "a");
    for (struct str rest = json_elements(value); depth && json_next(&rest, NULL, &member);)
        walk(member, depth - 1);
    for (struct str rest = json_members(value); depth && json_next(&rest, &key, &member);)
        walk(member, depth - 1);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct str text;
    size_t piece = take_choice(data, size, &text) + 1;
    uint64_t plain = scan(text, text.len + 1, false, false), skimmed = scan(text, text.len + 1, false, true);
    assert(scan(text, piece, true, false) == plain && scan(text, piece, true, true) == skimmed);
    assert(!plain || skimmed == plain);
    walk(str_trim(text), 8);
    struct buf squeezed[2] = {{0}};
    size_t commas[2];
    for (int vectors = 0; vectors < 2; vectors++) {
        json_use_vectors(vectors);
        struct json_squeezed done = json_squeeze(text, buf_reserve(&squeezed[vectors], text.len));
        squeezed[vectors].len = done.length;
        commas[vectors] = done.commas;
    }
    assert(commas[0] == commas[1] && str_equal(buf_str(&squeezed[0]), buf_str(&squeezed[1])));
    buf_free(&squeezed[0]);
    buf_free(&squeezed[1]);
    if (plain) {
        struct buf packed = {0};
        json_to_msgpack(str_trim(text), &packed);
        buf_free(&packed);
    }
    return 0;
}
