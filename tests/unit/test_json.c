#include "base/json/splice.h"
#include "base/json/write.h"
#include "test.h"

enum { TAG_IDS = 1, TAG_LIMIT, TAG_OTHER, TAGS };

static const struct json_path params[] = {{"limit", TAG_LIMIT, NULL}, {0}};
static const struct json_path members[] = {
    {"ids", TAG_IDS, NULL}, {"params", 0, params}, {JSON_OTHERS, TAG_OTHER, NULL}, {0}};
static const struct json_path root = {"", 0, members};

static void remember(void *spans, int tag, struct str text, struct json_span span)
{
    (void)text;
    ((struct json_span *)spans)[tag] = span;
}

TEST(finds_wanted_spans_wherever_the_input_pauses)
{
    struct str text =
        STR("{\"params\": {\"limit\": 1}, \"x\": {\"ids\": [0]}, \"\\u0069ds\": [1, -2.5e3, 30,4 , NaN],"
            " \"params\": {\"deep\": {\"limit\": 2}, \"limit\": -Infinity}, \"a\\\"b\": \"\xe4\xb8\x96\\n\"}");
    for (size_t pause = 0; pause <= text.len; pause++) {
        struct json_span spans[TAGS] = {0};
        struct json_scanner scanner;
        json_scan_start(&scanner, &root, remember, spans);
        assert_true(json_scan(&scanner, str_slice(text, 0, pause), false));
        assert_true(json_scan(&scanner, text, true));
        assert_str_is(json_at(text, spans[TAG_IDS]), "[1, -2.5e3, 30,4 , NaN]");
        assert_int_equal(spans[TAG_IDS].count, 5);
        assert_str_is(json_at(text, spans[TAG_LIMIT]), "-Infinity");
        assert_str_is(json_key_at(text, spans[TAG_OTHER]), "\"a\\\"b\"");
    }
}

TEST(names_the_offending_byte)
{
    static const struct {
        const char *text, *said;
    } cases[] = {
        {"[1,]", "offset 3: expected a value"},       {"[01]", "offset 2: expected ',' or ']'"},
        {"[1.]", "offset 3: a number is unfinished"}, {"{\"a\" 1}", "offset 5: expected ':'"},
        {"{\"a\":1,}", "offset 7: expected a key"},   {"\"\\x\"", "offset 1: bad escape"},
        {"\"\t\"", "offset 1: a control character"},  {"\"\xed\xa0\x80\"", "offset 1: a string is not valid UTF-8"},
        {"{} x", "offset 3: unexpected text"},        {"[tru", "offset 4: the document ends too soon"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct error error;
        assert_null(json_parse(str_from(cases[i].text), &error).ptr);
        assert_contains(error.text, cases[i].said);
    }
}

TEST(allows_nesting_up_to_the_limit)
{
    for (size_t depth = JSON_MAX_DEPTH; depth <= JSON_MAX_DEPTH + 1; depth++) {
        char text[2 * (JSON_MAX_DEPTH + 1)];
        memset(text, '[', depth);
        memset(text + depth, ']', depth);
        assert_int_equal(json_parse((struct str){text, 2 * depth}, NULL).ptr != NULL, depth == JSON_MAX_DEPTH);
    }
}

TEST(reads_values)
{
    struct str object =
        STR("{\"a\": 1, \"s\": \"],\\\"}\", \"a\": [16.0, 1.5, 9007199254740993], \"e\": \"\\ud83d\\ude00\\ud800\"}");
    struct str rest = json_elements(json_get(object, "a")), item;
    int64_t number;
    assert_true(json_next(&rest, NULL, &item) && json_to_i64(item, &number) && number == 16);
    assert_true(json_next(&rest, NULL, &item) && !json_to_i64(item, &number));
    assert_true(json_next(&rest, NULL, &item) && json_to_i64(item, &number) && number == 9007199254740993);
    assert_false(json_next(&rest, NULL, &item));
    assert_true(json_string_is(json_get(object, "s"), "],\"}"));
    assert_true(json_string_is(json_get(object, "e"), "\xf0\x9f\x98\x80\xef\xbf\xbd"));
    assert_null(json_get(json_get(object, "s"), "a").ptr);
    assert_null(json_string_dup(STR("\"a\\u0000b\"")));
}

TEST(writes_commas_escapes_and_numbers)
{
    struct buf out = {0};
    json_open_object(&out, NULL);
    json_put_text(&out, "t", "a\"\\\n\xff\xc3\xa9");
    json_open_array(&out, "n");
    json_put_number(&out, NULL, -0.25);
    json_put_number(&out, NULL, 1798174150.389049);
    json_put_number(&out, NULL, NAN);
    json_put_int(&out, NULL, INT64_MIN);
    json_close_array(&out);
    json_close_object(&out);
    assert_str_is(
        buf_str(&out),
        "{\"t\":\"a\\\"\\\\\\u000a\\ufffd\xc3\xa9\",\"n\":[-0.25,1798174150.389049,null,-9223372036854775808]}");
    buf_free(&out);
}

TEST(splices_leave_other_bytes_alone)
{
    struct str text = STR("{\"p\": {}, \"gone\" : 1 ,\"n\":  2}");
    const struct json_span inner = {6, 8, 0}, gone = {19, 20, 0}, n = {28, 29, 0}, whole = {0, text.len, 3},
                           absent = {0};
    for (size_t most = 1; most <= 16; most += 15) {
        struct splice splice = {0};
        buf_add_text(splice_set(&splice, whole, "z", absent), "9");
        buf_add_text(splice_set(&splice, whole, "n", n), "1");
        buf_add_text(splice_set(&splice, inner, "a", absent), "3");
        buf_add_text(splice_set(&splice, inner, "b", absent), "4");
        splice_remove(&splice, text, gone);
        struct str parts[16];
        struct buf out = {0};
        for (size_t i = 0, count = splice_parts(&splice, text, parts, most); i < count; i++)
            buf_add_str(&out, parts[i]);
        assert_str_is(buf_str(&out), "{\"p\": {\"a\":3,\"b\":4} ,\"n\":  1,\"z\":9}");
        buf_free(&out);
        splice_free(&splice);
    }
}

TEST(finds_strings_and_numbers_in_an_array)
{
    struct str array = STR("[7, 16.0, \"b\\u0066\", [3], null]");
    assert_true(json_array_has(array, STR("7")) && json_array_has(array, STR("16")));
    assert_true(json_array_has(array, STR("bf")));
    assert_false(json_array_has(array, STR("3")) || json_array_has(array, STR("b")) || json_array_has(array, STR("")));
    assert_false(json_array_has(STR("7"), STR("7")) || json_array_has(STR_NONE, STR_NONE));
}

TEST(names_an_unknown_field_and_the_known_ones)
{
    static const char *const names[] = {"start", "stop", NULL};
    struct error error;
    assert_true(json_check_fields(STR("{\"stop\": {\"inner\": 1}}"), names, &error));
    assert_false(json_check_fields(STR("{\"stop\": 1, \"steps\": 2}"), names, &error));
    assert_string_equal(error.text, "unknown field \"steps\"; the fields are start, stop");
}

RUN_TESTS(cmocka_unit_test(finds_strings_and_numbers_in_an_array),
          cmocka_unit_test(names_an_unknown_field_and_the_known_ones),
          cmocka_unit_test(finds_wanted_spans_wherever_the_input_pauses), cmocka_unit_test(names_the_offending_byte),
          cmocka_unit_test(allows_nesting_up_to_the_limit), cmocka_unit_test(reads_values),
          cmocka_unit_test(writes_commas_escapes_and_numbers), cmocka_unit_test(splices_leave_other_bytes_alone))
