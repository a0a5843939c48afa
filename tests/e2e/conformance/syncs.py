"""Each mode of a sync from disk, with every token's version checked against the weights that made it."""

import json

import pytest
from harness import Server, wait_for

from .dialects import NATIVE
from .fleet import GREEDY_CHOICES, PROMPT, TOKEN_ROUTES
from .samples import assert_made_by, assert_versions, choices_of, read_choice, sample_of

CROSSING_MODES = pytest.mark.parametrize(("mode", "stream"), [("carry", False), ("keep", False), ("keep", True)])


def begin_sync(fleet, daemon, version, weights, mode):
    request = {"version": version, "path": str(fleet.checkpoint(weights)), "mode": mode}
    return fleet.begin(daemon, "/tailgate/v1/sync", request)


def assert_committed(sync):
    assert sync.result().json["outcome"] == "committed", sync.result().body


def record_of(daemon, reply):
    [record] = [r for r in daemon.traces(kind="request") if r["id"] == reply.headers["X-Tailgate-Request"]]
    return record


def assert_every_engine_serves(fleet, daemon, version, weights):
    """The prompt is the one that earlier requests had, so that a prefix cache which was not flushed would show."""
    request = fleet.greedy(NATIVE, PROMPT, 12, ignore_eos=True)
    for engine in fleet.engines:
        assert_made_by(fleet, weights, PROMPT, sample_of(engine.post(*request)).tokens)
        assert not fleet.has("labels") or fleet.label(engine) == version
    reply = daemon.post(*request)
    assert_versions(fleet, PROMPT, reply, record_of(daemon, reply), {version: weights})


@pytest.mark.parametrize("mode", ["drain", "rolling"])
def test_requests_that_end_by_themselves_around_a_sync_have_one_version_each(fleet, mode):
    daemon, request = fleet.daemon(max_inflight=1), fleet.greedy(NATIVE, PROMPT, 24, ignore_eos=True)
    replies = [fleet.begin(daemon, *request) for _ in range(4)]
    wait_for(lambda: daemon.status["in_flight"] or any(reply.done() for reply in replies), "a request to run")
    assert_committed(begin_sync(fleet, daemon, "7", "new", mode))
    versions = [reply.result().headers["X-Tailgate-Version"] for reply in replies]
    assert "0" in versions
    for reply, version in zip(replies, versions, strict=True):
        weights = {version: {"0": "old", "7": "new"}[version]}
        assert_versions(fleet, PROMPT, reply.result(), record_of(daemon, reply.result()), weights)
    assert_every_engine_serves(fleet, daemon, "7", "new")


def test_a_drain_ends_earlier_requests_on_the_old_weights_and_holds_later_ones(fleet):
    daemon, request = fleet.daemon(max_inflight=1), fleet.greedy(NATIVE, PROMPT, 12, ignore_eos=True)
    running = [fleet.begin_endless(daemon, name=f"running-{index}") for index in range(2)]
    queued = fleet.begin(daemon, *request)
    daemon.await_status(queued=1)
    sync = begin_sync(fleet, daemon, "7", "new", "drain")
    daemon.await_status(admission="closed")
    later = fleet.begin(daemon, *request)
    daemon.await_status(queued=2)
    for index in range(2):
        assert not sync.done() and not later.done()
        fleet.abort(daemon, NATIVE, f"running-{index}")
        queued.result()
    assert_committed(sync)
    for reply in (*running, queued):
        assert_versions(fleet, PROMPT, reply.result(), record_of(daemon, reply.result()), {"0": "old"})
    assert_versions(fleet, PROMPT, later.result(), record_of(daemon, later.result()), {"7": "new"})
    assert_every_engine_serves(fleet, daemon, "7", "new")


def test_a_rolling_sync_serves_the_new_weights_while_earlier_requests_go_on_with_the_old(fleet):
    fleet.require("aborts")
    daemon = fleet.daemon()
    earlier = [fleet.begin_endless(daemon) for _ in fleet.engines]
    sync = begin_sync(fleet, daemon, "7", "new", "rolling")
    wait_for(lambda: (daemon.status["sync"] or {}).get("phase", "check") != "check", "the sync to begin")
    # The earlier requests are gathered onto one engine only if as many later ones are waiting for the other.
    later = fleet.post_all(daemon, [fleet.greedy(NATIVE, PROMPT, 12, ignore_eos=True)] * 2)
    assert not sync.done() and not any(reply.done() for reply in earlier)
    wait_for(lambda: fleet.running() == 2, "both earlier requests to run on one engine")
    fleet.await_steps()
    fleet.abort(daemon)
    assert_committed(sync)
    records = [record_of(daemon, reply.result()) for reply in earlier]
    for reply, record in zip(earlier, records, strict=True):
        assert_versions(fleet, PROMPT, reply.result(), record, {"0": "old"})
    assert len({record["replica"] for record in records}) == 1 and any(record["cuts"] for record in records)
    for reply in later:
        assert_versions(fleet, PROMPT, reply, record_of(daemon, reply), {"7": "new"})
    assert_every_engine_serves(fleet, daemon, "7", "new")


def cross(fleet, daemon, mode, samples=1):
    """Takes the running samples to the weights "new", and lets each make some tokens there."""
    fleet.require("aborts" if mode == "carry" else "flush while kept")
    assert_committed(begin_sync(fleet, daemon, "7", "new", mode))
    wait_for(lambda: fleet.running() == samples, "the samples to go on")
    fleet.await_steps()


@TOKEN_ROUTES
@CROSSING_MODES
def test_a_sample_that_crosses_two_syncs_has_each_tokens_version(fleet, route, mode, stream):
    daemon = fleet.daemon()
    reply = fleet.begin_endless(daemon, route, stream=stream)
    cross(fleet, daemon, mode)
    assert_committed(begin_sync(fleet, daemon, "8", "ending", mode))
    sample, record = sample_of(reply.result()), record_of(daemon, reply.result())
    assert (sample.finish, sample.tokens.index(fleet.end_token)) == ("stop", len(sample.tokens) - 1)
    assert_versions(fleet, PROMPT, reply.result(), record, {"0": "old", "7": "new", "8": "ending"})
    assert record["staleness"] == 2
    assert mode != "carry" or not any(span["estimated"] for span in record["version_spans"])


@CROSSING_MODES
def test_a_sample_that_crosses_a_sync_and_is_aborted_has_each_tokens_version(fleet, mode, stream):
    daemon = fleet.daemon()
    reply = fleet.begin_endless(daemon, stream=stream)
    cross(fleet, daemon, mode)
    fleet.abort(daemon)
    assert sample_of(reply.result()).finish == "abort"
    assert_versions(fleet, PROMPT, reply.result(), record_of(daemon, reply.result()), {"0": "old", "7": "new"})
    assert_every_engine_serves(fleet, daemon, "7", "new")


def test_the_spans_of_a_carried_split_request_are_summed_over_its_choices(fleet):
    daemon = fleet.daemon()
    reply = fleet.begin(daemon, *fleet.endless_request(n=2, **GREEDY_CHOICES))
    wait_for(lambda: fleet.running() == 2, "both choices to run")
    fleet.await_steps()
    cross(fleet, daemon, "carry", samples=2)
    fleet.abort(daemon)
    samples = [read_choice(choice) for choice in choices_of(reply.result())]
    records = sorted(daemon.traces(kind="request"), key=lambda record: record["choice"])
    counts = [[span["tokens"] for span in record["version_spans"]] for record in records]
    for sample, (old, new) in zip(samples, counts, strict=True):
        assert old + new == len(sample.tokens)
        assert_made_by(fleet, "old", PROMPT, sample.tokens[:old])
        assert_made_by(fleet, "new", PROMPT + sample.tokens[:old], sample.tokens[old:])
    spans = json.loads(reply.result().headers["X-Tailgate-Version-Spans"])
    assert [(s["version"], s["tokens"]) for s in spans] == list(
        zip("07", map(sum, zip(*counts, strict=True)), strict=True)
    )


def test_sglang_takes_admin_calls_only_with_its_key(fleet):
    fleet.require("admin key")
    stranger = Server(fleet.engines[0].url)
    calls = [fleet.dialect.pause_call("abort"), fleet.dialect.reload_call(fleet.checkpoint("new"))]
    calls += [fleet.dialect.abort_call(), (fleet.dialect.flush_route, {}), (fleet.dialect.sleep_route, {})]
    assert [stranger.post(*call).status for call in calls] == [401] * len(calls)
    reply = stranger.post(*fleet.greedy(NATIVE, PROMPT, 12, ignore_eos=True))
    assert_made_by(fleet, "old", PROMPT, sample_of(reply).tokens)
