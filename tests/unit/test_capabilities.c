#include "engines/capabilities.h"
#include "engines/kind.h"
#include "test.h"

TEST(a_release_is_read_as_its_makers_spell_it)
{
    const char *known[] = {"0.5.10.post1", "v0.5.12", "0.5.18rc1", "1.0", "1.0.7+cu130", "0.5.21.dev4+g1234abc"};
    const char *unknown[] = {"", "dev", "0.0.0", "0.1.dev1+gabc", "1.1.0", "2.0.0", "0.5.4294967314", "1..2"};
    for (size_t i = 0; i < COUNT_OF(known); i++)
        assert_true(release_is_known(&kind_sglang, known[i]));
    for (size_t i = 0; i < COUNT_OF(unknown); i++)
        assert_false(release_is_known(&kind_sglang, unknown[i]));
}

TEST(a_capability_begins_with_its_release_and_is_not_assumed_of_an_unknown_one)
{
    assert_false(capabilities_of(&kind_sglang, "0.5.17.post3") & CAN_SEE_END_AT_LIMIT);
    assert_true(capabilities_of(&kind_sglang, "0.5.18") & CAN_SEE_END_AT_LIMIT);
    assert_false(capabilities_of(&kind_sglang, "3.0.0") & CAN_SEE_END_AT_LIMIT);
    assert_false(capabilities_of(&kind_vllm, "0.25.1") & CAN_ABORT);
    assert_true(capabilities_of(&kind_vllm, "0.26.0+cpu") & CAN_ABORT);
    assert_false(capabilities_of(&kind_vllm, "") & CAN_ABORT);
}

RUN_TESTS(cmocka_unit_test(a_release_is_read_as_its_makers_spell_it),
          cmocka_unit_test(a_capability_begins_with_its_release_and_is_not_assumed_of_an_unknown_one))
