"""The prefix hits in a trace, against what a real engine caches of an episode."""

import pytest
from harness import SGLANG_GENERATE, VLLM_GENERATE, body_for
from servers import ADMIN_KEY, RealEngine

pytestmark = [pytest.mark.thorough, pytest.mark.releases("vllm-0.35.0", "sglang-1.0.1")]


def test_an_episodes_later_turns_are_found_in_the_cache(lab, release, checkpoints):
    engine = RealEngine(lab, release, checkpoints[0])
    route = VLLM_GENERATE if engine.kind == "vllm" else SGLANG_GENERATE
    daemon = lab.daemon([engine.await_start()], poll_interval="20ms", engine_token=ADMIN_KEY)
    context = [40 + i % 47 for i in range(4 * 64)]
    for turn in range(1, 5):
        body = body_for(route, context[: 64 * turn], 100, ignore_eos=True)
        assert daemon.post(route, body, {"X-Session-ID": "s", "X-Dynamo-Session-Final": str(turn == 4)}).status == 200
    [wave] = daemon.await_waves(1)
    assert (wave["episodes"], wave["turns"]) == (1, 4)
    assert wave["prefix_hit_basis"] == ("counters" if engine.kind == "vllm" else "replies")
    assert wave["prefix_hit_share"] == pytest.approx((64 + 128 + 192) / 640, abs=0.1)
