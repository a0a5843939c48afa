"""A LoRA adapter is loaded, used and unloaded."""

import pytest
from harness import wait_for

from .dialects import NATIVE, succeed
from .fleet import ADMIN_KEY, PROMPT, TOKEN_ROUTES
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


def listed_by(daemon):
    return [model["id"] for model in daemon.get("/v1/models").json["data"] if model.get("parent")]


@TOKEN_ROUTES
def test_an_unload_waits_for_samples_that_are_held_queued_or_between_cuts(fleet, adapter, route):
    daemon, request = fleet.daemon(cut_every=2, max_inflight=1), tuned_request(fleet, route)
    for held in (False, True):
        succeed(daemon, fleet.dialect.load_route, adapter)
        assert listed_by(daemon) == [NAME]
        fleet.pause(daemon, "recompute")
        pending = [fleet.begin(daemon, *request) for _ in range(6)]
        daemon.await_status(queued=6)
        if not held:
            fleet.resume(daemon)
        succeed(daemon, fleet.dialect.unload_route, {"lora_name": NAME})
        if held:
            fleet.resume(daemon)
        else:
            assert daemon.status["queued"] == daemon.status["in_flight"] == 0
        for reply in pending:
            tokens = sample_of(reply.result()).tokens
            assert len(tokens) == 14
            assert_made_by(fleet, "adapter", PROMPT, tokens)
        wait_for(lambda: not any(map(adapters_of, fleet.engines)), "the engines to unload it")
        assert not listed_by(daemon)


def test_an_engine_that_joins_after_a_restart_of_the_daemon_is_given_the_adapter(fleet, adapter):
    (first, second), state_dir = fleet.engines, fleet.lab.folder / "kept"
    daemon = fleet.daemon([first], state_dir=state_dir)
    for route in (fleet.dialect.load_route, fleet.dialect.unload_route, fleet.dialect.load_route):
        succeed(daemon, route, adapter)
    daemon.process.kill()
    daemon = fleet.daemon([first, second], state_dir=state_dir)
    daemon.await_states("ready", "ready")
    assert adapters_of(first) == adapters_of(second) == listed_by(daemon) == [NAME]
    succeed(daemon, "/tailgate/v1/replicas", {"action": "drain", "url": first.url})
    reply = daemon.post(*tuned_request(fleet, NATIVE))
    assert (reply.headers["X-Tailgate-Replica"], reply.headers["X-Tailgate-Version"]) == (second.url, "0+1")
    assert_made_by(fleet, "adapter", PROMPT, sample_of(reply).tokens)


def test_a_copy_that_is_in_the_way_on_one_engine_is_replaced_and_the_next_version_is_free(fleet, adapter):
    daemon = fleet.daemon()
    succeed(fleet.engines[1], fleet.dialect.load_route, adapter)
    succeed(daemon, fleet.dialect.load_route, adapter)
    assert daemon.states == ["ready", "ready"] and daemon.status["version"] == "0"
    assert daemon.sync(1, fleet.checkpoint("old")).status == 200
    for reply in fleet.post_all(daemon, [tuned_request(fleet, NATIVE)] * 4):
        assert reply.headers["X-Tailgate-Version"] == "1"
        assert_made_by(fleet, "adapter", PROMPT, sample_of(reply).tokens)


def test_an_engine_that_registers_with_its_key_is_served_and_scraped(fleet, adapter):
    daemon, engine = fleet.daemon([], engine_token=""), fleet.engines[0]
    succeed(daemon, "/workers", {"url": engine.url, "api_key": ADMIN_KEY})
    succeed(daemon, fleet.dialect.load_route, adapter)
    assert_made_by(fleet, "adapter", PROMPT, sample_of(daemon.post(*tuned_request(fleet, NATIVE))).tokens)
    assert ADMIN_KEY.encode() not in daemon.get("/server_info").body
    series = [line for line in daemon.get("/engine_metrics").body.decode().splitlines() if line[0] != "#"]
    assert any(line.startswith(f"{fleet.kind}:") for line in series)
    assert all(f'{{worker_addr="{engine.url}"' in line for line in series)
