"""A LoRA adapter is loaded, used and unloaded."""

import pytest

from .dialects import NATIVE, succeed
from .fleet import PROMPT, TOKEN_ROUTES
from .samples import assert_made_by, assert_same, sample_of

NAME = "tuned"


@pytest.fixture
def adapter(fleet):
    """The body of the call that loads it."""
    fleet.require("adapters")
    yield {"lora_name": NAME, "lora_path": str(fleet.checkpoint("adapter"))}
    for engine in fleet.engines:
        engine.post(fleet.dialect.unload_route, {"lora_name": NAME})


def adapters_of(engine):
    return [model["id"] for model in engine.get("/v1/models").json["data"] if model["parent"]]


def tuned_request(fleet, route):
    return fleet.greedy(route, PROMPT, 14, top=fleet.dialect.with_adapter(NAME), ignore_eos=True)


def test_an_adapter_changes_only_the_requests_that_name_it(fleet, adapter):
    engine = fleet.engines[0]
    succeed(engine, fleet.dialect.load_route, adapter)
    assert engine.post(fleet.dialect.load_route, adapter).status == 400
    assert adapters_of(engine) == [NAME]
    requests = [tuned_request(fleet, NATIVE), fleet.greedy(NATIVE, PROMPT, 14, ignore_eos=True)]
    # They run one after the other, since vLLM's CPU code gives an adapter to every request in its batch.
    tuned, plain = (sample_of(engine.post(*request)).tokens for request in requests)
    assert_made_by(fleet, "adapter", PROMPT, tuned)
    assert_made_by(fleet, "old", PROMPT, plain)
    assert tuned != plain


@TOKEN_ROUTES
def test_a_sample_keeps_its_adapter_through_cuts_and_moves(fleet, adapter, route):
    daemon, request = fleet.daemon(cut_every=3), tuned_request(fleet, route)
    succeed(daemon, fleet.dialect.load_route, adapter)
    for reply in fleet.post_all(daemon, [request] * 4):
        assert_same(reply, fleet.engines[1].post(*request))
        assert_made_by(fleet, "adapter", PROMPT, sample_of(reply).tokens)
    records = daemon.traces(kind="request")
    assert all(record["cuts"] for record in records)
    assert {p["replica"] for record in records for p in record["placements"]} == {e.url for e in fleet.engines}

    succeed(daemon, fleet.dialect.unload_route, {"lora_name": NAME})
    assert [adapters_of(engine) for engine in fleet.engines] == [[], []]
    status = {"vllm": 404, "sglang": 200}[fleet.kind]  # SGLang loads an adapter again when a request names it.
    assert [server.post(*request).status for server in (daemon, *fleet.engines)] == [status] * 3
    assert daemon.states == ["ready", "ready"]
