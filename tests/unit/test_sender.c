#include "tests/unit/test.h"

#include "sync/sender/packer.h"
#include "sync/sender/safetensors.h"
#include "sync/sender/tailgate_sender.h"
#include "sync/sender/tcpstore_protocol.h"

/* From "name:bytes name:bytes". */
static struct weights weights_of(const char *text)
{
    struct weights list = {0};
    for (struct str rest = str_from(text), item, name; str_next(&rest, ' ', &item);) {
        struct weight weight = {0};
        require(str_next(&item, ':', &name) && str_to_u64(item, &weight.bytes));
        weight.name = str_dup(name);
        weights_add(&list, weight);
    }
    return list;
}

/* `expected` is each tensor's offset, after a bar if it opens a bucket. */
static void assert_packs(const char *tensors, bool packed, bool known_ahead, const char *expected)
{
    struct weights list = weights_of(tensors);
    struct packer packer = {.limit = 128, .packed = packed, .ahead = known_ahead ? &list : NULL};
    struct buf seen = {0};
    for (size_t i = 0; i < list.count; i++) {
        bool opens;
        unsigned offset = (unsigned)packer_place(&packer, &list.items[i], &opens);
        buf_printf(&seen, "%s%u", opens ? "|" : " ", offset);
    }
    assert_str_is(buf_str(&seen), expected);
    buf_free(&seen);
    weights_free(&list);
}

TEST(buckets_hold_whole_layers)
{
    assert_packs("l.0.a:48 l.0.b:48 l.1.a:16 l.1.b:48 l.2.a:64", true, true, "|0 48|0 16 64");
    assert_packs("l.1.a:16 l.10.a:96 l.10.b:96 l.10.c:16", true, true, "|0|0|0 96");
    assert_packs("l.0.a:16 l.0.b:64 l.1.a:16 l.1.b:64", true, false, "|0 16|0 16");
}

TEST(a_tensor_larger_than_a_bucket_goes_alone)
{
    assert_packs("a:16 b:1024 c:0 d:16", false, true, "|0|0|0 0");
}

TEST(only_the_last_tensor_of_a_packed_bucket_may_need_padding)
{
    assert_packs("a:16 b:4 c:16 d:0 e:16", true, true, "|0 16|0 16|0");
    assert_packs("a:16 b:4 c:16 d:0 e:16", false, true, "|0 16 32 48 48");
}

TEST(layers_are_sent_in_the_order_of_their_numbers)
{
    struct weights list = weights_of("m.l.10.a:1 m.norm:1 m.l.2.b:1 m.l.2.a:1 head:1");
    const char *expected[] = {"head", "m.norm", "m.l.2.a", "m.l.2.b", "m.l.10.a"};
    weights_sort_by_layer(&list);
    for (size_t i = 0; i < COUNT_OF(expected); i++)
        assert_string_equal(list.items[i].name, expected[i]);
    weights_free(&list);
}

TEST(a_header_with_any_byte_changed_is_refused_or_stays_inside_its_file)
{
    char header[] = "{\"b\":{\"dtype\":\"F4\",\"shape\":[2,4],\"data_offsets\":[8,12]},\"__metadata__\":{},"
                    "\"a\":{\"dtype\":\"I64\",\"shape\":[],\"data_offsets\":[0,8]}}";
    uint64_t data_at = SAFETENSORS_PREFIX_BYTES + strlen(header), accepted = 0;
    for (char *at = header; *at; at++) {
        char original = *at;
        for (int byte = 0; byte < 256; byte++) {
            struct weights list = {0};
            struct error error;
            *at = (char)byte;
            bool good = safetensors_parse_header((struct str){header, sizeof header - 1}, data_at + 12, &list, &error);
            require(good || *at != original);
            for (size_t i = 0; good && i < list.count; i++)
                assert_in_range(list.items[i].offset, data_at, data_at + 12 - list.items[i].bytes);
            accepted += good;
            weights_free(&list);
        }
        *at = original;
    }
    assert_true(accepted > sizeof header); /* the original, and other names */
}

#define VALIDATE "\x00\xce\xf7\x85\x3c"
#define ONE "\x01\0\0\0\0\0\0\0"

static bool serve(struct tcpstore_table *table, struct tcpstore_session *session, struct str request)
{
    buf_add_str(&session->in, request);
    return tcpstore_serve(table, session);
}

TEST(the_store_answers_a_request_that_comes_a_byte_at_a_time)
{
    struct tcpstore_table table = {0};
    struct tcpstore_session waiter = {0}, setter = {0};
    struct str request = STR(VALIDATE "\x0dping\x06" ONE ONE "k");
    for (size_t i = 0; i < request.len; i++)
        assert_true(serve(&table, &waiter, str_slice(request, i, i + 1)));
    assert_str_is(buf_str(&waiter.out), "ping");
    assert_true(serve(&table, &setter, STR(VALIDATE "\x01" ONE "k" ONE "v")));
    assert_true(serve(&table, &waiter, STR("\x03" ONE "k")));
    assert_true(str_equal(buf_str(&waiter.out), STR("ping\0" ONE "v")));
    tcpstore_session_free(&waiter);
    tcpstore_session_free(&setter);
    tcpstore_table_free(&table);
}

TEST(no_client_can_change_the_id_or_fill_the_store)
{
    const struct str refused[] = {
        STR(VALIDATE "\x01" ONE "k" ONE "x"),
        STR(VALIDATE "\x02" ONE "k" ONE "v" ONE "x"),
        STR(VALIDATE "\x04" ONE "k" ONE),
        STR(VALIDATE "\x09" ONE "k" ONE "x"),
        STR(VALIDATE "\x0b" ONE ONE "k" ONE "x"),
        STR(VALIDATE "\x12" ONE "k" ONE),
        STR(VALIDATE "\x0e"),
        STR("\x03" ONE "k"),
        STR("\x00....\x03" ONE "k"),
        STR("GET / HTTP/1.1\r\n"),
    };
    struct tcpstore_table table = {0};
    struct tcpstore_session session = {0};
    tcpstore_table_seal(&table, STR("k"), STR("v"));
    for (size_t i = 0; i < COUNT_OF(refused); i++) {
        assert_false(serve(&table, &session, refused[i]));
        tcpstore_session_free(&session);
        session.validated = false;
    }
    assert_true(serve(&table, &session, STR(VALIDATE "\x08" ONE "k\x03" ONE "k")));
    assert_true(str_equal(buf_str(&session.out), STR("\0\0\0\0\0\0\0\0" ONE "v")));

    static const char filler[64 * KIB];
    size_t taken = 0;
    assert_true(serve(&table, &session, STR("\x01\xff\xff\xff\xff\xff\xff\xff\xff")));
    while (serve(&table, &session, (struct str){filler, sizeof filler}))
        require((taken += sizeof filler) <= TCPSTORE_MAX_BYTES);
    tcpstore_session_free(&session);
    tcpstore_table_free(&table);
}

TEST(structs_of_other_releases_are_served_within_their_size)
{
    struct {
        struct tailgate_push known;
        int later;
    } push = {{.size = sizeof push, .version = "1", .path = "/no/checkpoint"}, 0};
    struct tailgate_sender *sender = tailgate_sender_new((const char *[]){"--update-transport=cpu_serialize", NULL});
    assert_int_equal(tailgate_sender_push(sender, &push.known), 1);
    assert_contains(tailgate_sender_error(sender), "/no/checkpoint");
    push.later = 1;
    assert_int_equal(tailgate_sender_push(sender, &push.known), 1);
    assert_contains(tailgate_sender_error(sender), "does not have");
    tailgate_sender_free(sender);

    struct tailgate_gpu_report report = {offsetof(struct tailgate_gpu_report, problem), .problem = "untouched"};
    assert_int_not_equal(tailgate_gpu_probe("/no/nccl", "/no/cuda", &report), 0);
    assert_string_equal(report.problem, "untouched");
}

RUN_TESTS(cmocka_unit_test(buckets_hold_whole_layers), cmocka_unit_test(a_tensor_larger_than_a_bucket_goes_alone),
          cmocka_unit_test(only_the_last_tensor_of_a_packed_bucket_may_need_padding),
          cmocka_unit_test(layers_are_sent_in_the_order_of_their_numbers),
          cmocka_unit_test(a_header_with_any_byte_changed_is_refused_or_stays_inside_its_file),
          cmocka_unit_test(the_store_answers_a_request_that_comes_a_byte_at_a_time),
          cmocka_unit_test(no_client_can_change_the_id_or_fill_the_store),
          cmocka_unit_test(structs_of_other_releases_are_served_within_their_size))
