#include "engines/allowlist.h"
#include "test.h"

TEST(names_match_names_and_addresses_match_ranges)
{
    const char *list = "127.1.0.0/17, 127.9.9.9,Node1.localhost, *.pods.localhost, [::1]";
    const char *const inside[] = {"127.1.127.255",   "127.9.9.9",          "::ffff:127.9.9.9",
                                  "node1.LOCALHOST", "a.b.pods.localhost", "::1"};
    const char *const outside[] = {"127.1.128.0",    "127.9.9.8",       "127.1.0.0/8", "node12.localhost",
                                   "pods.localhost", "xpods.localhost", "localhost",   ""};
    for (size_t i = 0; i < COUNT_OF(inside); i++)
        assert_true(allowlist_has(list, inside[i]));
    for (size_t i = 0; i < COUNT_OF(outside); i++)
        assert_false(allowlist_has(list, outside[i]));
    assert_false(allowlist_has(NULL, "127.0.0.1"));
}

TEST(other_spellings_of_an_address_are_no_names)
{
    assert_true(host_is_loopback("127.3.2.1") && host_is_loopback("localhost"));
    assert_false(host_is_loopback("127.1") || host_is_loopback("0x7f000001") ||
                 host_is_loopback("127.0.0.1.localhost"));
    struct error error;
    assert_true(allowlist_check("127.0.0.0/8 ::1/128 *.localhost", &error));
    const char *const bad[] = {"127.0.0.0/33", "*", "*.1", "localhost:80", "http://localhost"};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_false(allowlist_check(bad[i], &error));
}

RUN_TESTS(cmocka_unit_test(names_match_names_and_addresses_match_ranges),
          cmocka_unit_test(other_spellings_of_an_address_are_no_names))
