"""Each kind of pause: on the engine itself, behind tailgate's back, and by a trainer through tailgate."""

import pytest
from harness import wait_for

from .dialects import NATIVE, metric, succeed
from .fleet import PROMPT
from .samples import assert_made_by, assert_same, assert_versions, sample_of

EACH_PAUSE = pytest.mark.parametrize("mode", ["abort", "wait", "recompute", "in_place"])
KEEPING_PAUSES = pytest.mark.parametrize("mode", ["recompute", "in_place"])


def test_a_pause_that_aborts_returns_the_tokens_so_far(fleet):
    engine = fleet.engines[0]
    reply = fleet.begin_endless(engine)
    fleet.pause(engine, "abort")
    assert sample_of(reply.result()).finish == "abort" and fleet.is_paused(engine)
    assert_made_by(fleet, "old", PROMPT, sample_of(reply.result()).tokens)
    wait_for(lambda: fleet.flush(engine), "the cache to be flushed")


def test_a_pause_that_waits_answers_when_the_last_request_has_ended(fleet):
    fleet.require("pause wait")
    engine = fleet.engines[0]
    reply = fleet.begin_endless(engine)
    pause = fleet.begin(engine, *fleet.dialect.pause_call("wait"))
    wait_for(lambda: fleet.is_paused(engine), "the pause to begin")
    made = metric(engine, "vllm:generation_tokens_total")
    wait_for(lambda: metric(engine, "vllm:generation_tokens_total") > made + 3, "more tokens")
    assert not pause.done() and not reply.done()
    fleet.abort(engine)
    assert pause.result().status == 200


@KEEPING_PAUSES
def test_a_pause_that_keeps_requests_lets_them_go_on_and_labels_each_token(fleet, mode):
    engine = fleet.engines[0]
    reply = fleet.begin_endless(engine)
    flushed = [fleet.flush(engine)]
    fleet.pause(engine, mode)
    flushed.append(fleet.flush(engine))
    if fleet.has("refused flushes"):
        assert flushed == [False, mode == "recompute" and fleet.has("flush while kept")]
    fleet.update(engine, "ending", "7")
    assert fleet.is_paused(engine) and not reply.done()
    fleet.resume(engine)
    sample = sample_of(reply.result())
    *kept, last = sample.tokens
    assert (sample.finish, last) == ("stop", fleet.end_token) and not fleet.is_paused(engine)
    assert_made_by(fleet, "old", PROMPT, kept)
    spans = [
        {"version": "default", "start": 0, "end": len(kept)},
        {"version": "7", "start": len(kept), "end": len(kept) + 1},
    ]
    assert sample.spans == (spans if fleet.has("spans") else None)


@EACH_PAUSE
def test_requests_wait_through_someone_elses_pause(fleet, mode):
    fleet.require("shown pauses", *["pause wait"] if mode == "wait" else [])
    engine, request = fleet.engines[0], fleet.greedy(NATIVE, [40, 41], 4, ignore_eos=True)
    daemon, expected = fleet.daemon([engine]), engine.post(*request)
    fleet.pause(engine, mode)
    at_once = fleet.begin(daemon, *request)  # This one most likely comes before the daemon knows.
    daemon.await_states("paused")
    later = fleet.begin(daemon, *request)
    wait_for(lambda: (status := daemon.status)["queued"] + status["in_flight"] == 2, "both requests")
    fleet.resume(engine)
    assert_same(at_once.result(), expected)
    assert_same(later.result(), expected)


@EACH_PAUSE
def test_a_trainer_pauses_updates_and_resumes_through_tailgate(fleet, mode):
    fleet.require(*{"wait": ["pause wait"], "recompute": ["flush while kept"]}.get(mode, []))
    daemon, keeps = fleet.daemon(), mode in ("recompute", "in_place")
    earlier = fleet.begin_endless(daemon)
    pause = fleet.begin(daemon, *fleet.dialect.pause_call(mode))
    daemon.await_status(admission="closed")
    if mode == "wait":
        fleet.await_steps()
        assert not pause.done()
        fleet.abort(daemon)
    assert pause.result().status == 200
    assert not fleet.has("shown pauses") or all(map(fleet.is_paused, fleet.engines))
    later = fleet.begin(daemon, *fleet.greedy(NATIVE, PROMPT[::-1], 12, ignore_eos=True))
    daemon.await_status(queued=1)
    fleet.update(daemon, "new", "1")
    if mode != "in_place":
        succeed(daemon, fleet.dialect.flush_route)
    assert not later.done()
    fleet.resume(daemon)
    later.result()
    fleet.await_steps()
    assert earlier.done() != keeps
    fleet.abort(daemon)
    earlier.result()
    first, second = sorted(daemon.traces(kind="request"), key=lambda record: record["serial"])
    versions = {"0": "old", "1": "new"} if keeps else {"0": "old"}
    assert_versions(fleet, PROMPT, earlier.result(), first, versions, stale_cache=mode == "in_place")
    assert_versions(fleet, PROMPT[::-1], later.result(), second, {"1": "new"})
