/* cmocka, with the headers that it wants first. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/str.h"

#include <math.h>
#include <stdlib.h>

#define TEST(name) static void name(__attribute__((unused)) void **state)

#define RUN_TESTS(...)                                    \
    int main(void)                                        \
    {                                                     \
        const struct CMUnitTest tests[] = {__VA_ARGS__};  \
        return cmocka_run_group_tests(tests, NULL, NULL); \
    }

/* Unlike cmocka's own assertions, this tells the static analyser that the test stops here. */
#define require(condition)               \
    do {                                 \
        if (!(condition)) {              \
            fail_msg("not " #condition); \
            abort();                     \
        }                                \
    } while (0)

#define assert_near(actual, expected, tolerance)                                      \
    do {                                                                              \
        if (!(fabs((double)(actual) - (double)(expected)) <= (tolerance)))            \
            fail_msg(#actual " is %g, not %g", (double)(actual), (double)(expected)); \
    } while (0)

#define assert_str_is(actual, expected)                                               \
    do {                                                                              \
        struct str actual_ = (actual);                                                \
        if (!actual_.ptr || !str_is(actual_, expected))                               \
            fail_msg(#actual " is \"%.*s\", not \"%s\"", STR_ARG(actual_), expected); \
    } while (0)

#define assert_contains(text, part)                              \
    do {                                                         \
        if (!strstr(text, part))                                 \
            fail_msg("\"%s\" does not hold \"%s\"", text, part); \
    } while (0)
