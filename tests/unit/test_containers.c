#include "base/base64.h"
#include "base/hash.h"
#include "base/heap.h"
#include "base/map.h"
#include "base/vec.h"
#include "test.h"

#define KEYS 300

TEST(a_map_agrees_with_an_array)
{
    struct map map = {0};
    bool present[KEYS] = {0};
    uint64_t seed = 1;
    size_t count = 0;
    for (int turn = 0; turn < 100000; turn++) {
        uint64_t key = random_next(&seed) % KEYS;
        assert_ptr_equal(map_get(&map, key << 40), present[key] ? &present[key] : NULL);
        if (present[key])
            map_remove(&map, key << 40);
        else
            map_put(&map, key << 40, &present[key]);
        count = present[key] ? count - 1 : count + 1;
        present[key] = !present[key];
        assert_int_equal(map.count, count);
    }
    map_free(&map);
}

struct item {
    struct heap_node node;
    uint64_t key;
    bool inside;
};

static bool smaller(const struct heap_node *a, const struct heap_node *b)
{
    return CONTAINER_OF(a, struct item, node)->key < CONTAINER_OF(b, struct item, node)->key;
}

TEST(a_heap_keeps_its_least_on_top)
{
    struct heap heap = {.before = smaller};
    struct item items[KEYS] = {0};
    uint64_t seed = 2;
    for (int turn = 0; turn < 20000; turn++) {
        struct item *item = &items[random_next(&seed) % KEYS];
        bool leaves = item->inside && turn % 2;
        item->key = random_next(&seed) % 1000;
        (leaves ? heap_remove : item->inside ? heap_update : heap_push)(&heap, &item->node);
        item->inside = !leaves;
        for (size_t i = 0; i < KEYS; i++)
            assert_false(items[i].inside && smaller(&items[i].node, heap_top(&heap)));
    }
    heap_free(&heap);
}

TEST(base64_matches_rfc_4648)
{
    static const char *const encoded[] = {"", "Zg==", "Zm8=", "Zm9v", "Zm9vYg==", "Zm9vYmE=", "Zm9vYmFy"};
    for (size_t length = 0; length < COUNT_OF(encoded); length++) {
        struct buf text = {0}, bytes = {0};
        base64_encode((struct str){"foobar", length}, &text);
        assert_str_is(buf_str(&text), encoded[length]);
        assert_true(base64_decode(buf_str(&text), &bytes) &&
                    str_equal(buf_str(&bytes), (struct str){"foobar", length}));
        assert_false(base64_decode(STR("Z g"), &bytes));
        buf_free(&text);
        buf_free(&bytes);
    }
}

TEST(a_vector_keeps_its_order_as_it_grows_and_shrinks)
{
    VEC(int) numbers = {0};
    for (int i = 0; i < 100; i++)
        assert_int_equal(*VEC_ADD(&numbers, i), i);
    VEC_REMOVE(&numbers, 99);
    VEC_REMOVE(&numbers, 0);
    const __typeof__(numbers) *constant = &numbers;
    int last = 0;
    VEC_FOR_EACH (number, constant)
        assert_int_equal(*number, ++last);
    assert_int_equal(last, 98);
    VEC_FREE(&numbers);
    VEC_FOR_EACH (number, &numbers)
        fail();
}

RUN_TESTS(cmocka_unit_test(a_vector_keeps_its_order_as_it_grows_and_shrinks),
          cmocka_unit_test(a_map_agrees_with_an_array), cmocka_unit_test(a_heap_keeps_its_least_on_top),
          cmocka_unit_test(base64_matches_rfc_4648))
