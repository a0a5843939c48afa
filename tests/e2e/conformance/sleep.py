"""vLLM's sleep and SGLang's release of memory. On a CPU neither frees anything, but both stop the engine."""

import pytest

from .dialects import NATIVE, succeed
from .samples import assert_same, sample_of


@pytest.fixture
def woken_afterwards(fleet):
    yield
    for engine in fleet.engines if fleet.has("waking twice") else []:
        succeed(engine, fleet.dialect.wake_route)


@pytest.mark.usefixtures("woken_afterwards")
def test_vllm_aborts_running_requests_to_sleep_and_sglang_refuses(fleet):
    fleet.require("sleep while running")
    engine = fleet.engines[0]
    reply = fleet.begin_endless(engine)
    answer = engine.post(fleet.dialect.sleep_route)
    if fleet.kind == "vllm":
        assert (answer.status, sample_of(reply.result()).finish) == (200, "abort")
        assert engine.get("/is_sleeping").json["is_sleeping"] and fleet.dialect.is_paused(engine)
        fleet.daemon([engine]).await_states("asleep")
    else:
        fleet.await_steps([engine])
        assert answer.status == 400 and not reply.done()


@pytest.mark.usefixtures("woken_afterwards")
def test_requests_wait_until_a_trainer_has_woken_every_part(fleet):
    daemon, request = fleet.daemon(), fleet.greedy(NATIVE, [40, 41], 6, ignore_eos=True)
    expected = fleet.engines[0].post(*request)
    succeed(daemon, fleet.dialect.sleep_route)
    waiting = [fleet.begin(daemon, *request) for _ in fleet.engines]
    for part in ("weights", "kv_cache", "cuda_graph")[: 3 if fleet.kind == "sglang" else 2]:
        daemon.await_status(queued=2, in_flight=0, admission="closed")
        assert daemon.status["trainer"]["state"] == "asleep"
        succeed(daemon, f"{fleet.dialect.wake_route}?tags={part}", {"tags": [part]})
    for reply in waiting:
        assert_same(reply.result(), expected)
    daemon.await_states("ready", "ready")
