"""The conformance suite, on the simulated engines of both dialects. Its tests are in the folder conformance."""

import contextlib
from pathlib import PurePosixPath

import pytest
from conformance import *  # noqa: F403
from conformance.dialects import DIALECTS, NATIVE, succeed
from conformance.fleet import ADMIN_KEY, SLOTS, Fleet
from conformance.samples import sample_of
from harness import Lab

RELEASES = ["vllm-0.35.0", "sglang-1.0.1"]
CONTEXT, FIRST_LENGTH_TOKEN = 131072, 1_000_000


class SimulatedFleet(Fleet):
    end_token, endless, kv_tokens = 2, 100_000, 120_000
    poll_interval = "50ms"

    def __init__(self, lab, release, count, ranks):
        kind = release.partition("-")[0]
        flags = {"dialect": kind, "slots": SLOTS, "kv_tokens": self.kv_tokens, "ranks": ranks, "median_tokens": 10}
        key = {"admin_api_key": ADMIN_KEY} if kind == "sglang" else {}
        super().__init__(release, lab.engines(count, speed=4, **flags | key))
        self.longest = CONTEXT if kind == "vllm" else self.kv_tokens
        self.judge = lab.engine(dialect=kind, speed=1e6)
        for engine in self.engines:
            engine.headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
            succeed(engine, *self.dialect.reload_call(self.path_of("old")))
        succeed(self.judge, self.dialect.load_route, {"lora_name": "a", "lora_path": str(self.path_of("adapter"))})

    def path_of(self, weights):
        return PurePosixPath("/weights", weights)

    def greedy_run(self, weights, prompt, tokens):
        """A sample's first token only names its length, so any weights might have made it."""
        given = int(tokens[0] > FIRST_LENGTH_TOKEN)
        adapter = self.dialect.with_adapter("a") if weights == "adapter" else {}
        succeed(self.judge, *self.dialect.reload_call(self.path_of("old" if adapter else weights)))
        request = self.greedy(NATIVE, prompt + tokens[:given], len(tokens), top=adapter, ignore_eos=weights != "ending")
        expected = tokens[:given] + sample_of(self.judge.post(*request)).tokens
        return next((i for i, token in enumerate(tokens) if expected[i : i + 1] != [token]), len(tokens))


@pytest.fixture(scope="module", params=RELEASES)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def pair(release, tmp_path_factory):
    with contextlib.closing(Lab(tmp_path_factory.mktemp("pair"))) as lab:
        yield SimulatedFleet(lab, release, count=2, ranks=1)


@pytest.fixture(scope="module")
def ranked(release, tmp_path_factory):
    with contextlib.closing(Lab(tmp_path_factory.mktemp("ranked"))) as lab:
        yield SimulatedFleet(lab, release, count=1, ranks=2)


@pytest.mark.parametrize(("flags", "update", "abort"), [({}, 200, 200), ({"admin_api_key": "none"}, 403, 200)])
def test_a_simulated_sglang_is_open_unless_it_is_told_that_it_has_no_key(lab, flags, update, abort):
    engine, dialect = lab.engine(dialect="sglang", **flags), DIALECTS["sglang"]
    assert engine.post(*dialect.reload_call("/weights/1")).status == update
    assert engine.post(*dialect.abort_call()).status == abort
    assert engine.state["reloads"] == (update == 200)
