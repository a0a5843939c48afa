#include "dispatch/response_homes.h"
#include "tests/unit/test.h"

#include <stdio.h>

TEST(only_the_latest_are_remembered)
{
    struct response_homes homes = {0};
    response_homes_add(&homes, STR("old"), 1, 0);
    response_homes_add(&homes, STR("twice"), 2, 0);
    response_homes_add(&homes, STR("twice"), 3, 7);
    for (int i = 1; i < RESPONSES_REMEMBERED; i++) {
        char id[16];
        snprintf(id, sizeof id, "%d", i);
        response_homes_add(&homes, str_from(id), 0, 0);
    }
    assert_null(response_homes_find(&homes, STR("old")));
    assert_int_equal(response_homes_find(&homes, STR("twice"))->replica, 3);
    assert_int_equal(homes.by_key.count, RESPONSES_REMEMBERED);
    response_homes_free(&homes);
}

RUN_TESTS(cmocka_unit_test(only_the_latest_are_remembered))
