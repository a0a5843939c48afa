"""An abort ends the requests that it names, wherever they are, and each keeps its tokens so far."""

from harness import wait_for

from .dialects import NATIVE, succeed
from .fleet import PROMPT, STREAMED_OR_NOT, TOKEN_ROUTES
from .samples import assert_made_by, sample_of


def assert_aborted_midway(fleet, reply):
    sample = sample_of(reply)
    assert sample.finish == "abort" and len(sample.logprobs) == len(sample.tokens)
    assert_made_by(fleet, "old", PROMPT, sample.tokens)
    return sample


@TOKEN_ROUTES
@STREAMED_OR_NOT
def test_an_abort_by_id_ends_that_request_alone(fleet, route, stream):
    engine = fleet.engines[0]
    for server in (engine, fleet.daemon([engine])):
        named = fleet.begin_endless(server, route, stream=stream, name=f"named-{server.address[1]}")
        other = fleet.begin_endless(server, route, stream=stream, name=f"other-{server.address[1]}")
        fleet.abort(server, route, f"named-{server.address[1]}")
        assert_aborted_midway(fleet, named.result())
        fleet.await_steps([engine])
        assert not other.done()
        fleet.abort(server)
        assert_aborted_midway(fleet, other.result())
        wait_for(lambda: not fleet.running(), "the engine to say that it is idle")


def test_an_abort_that_comes_after_the_end_touches_nothing(fleet):
    engine = fleet.engines[0]
    other = fleet.begin_endless(engine)
    succeed(engine, *fleet.greedy(NATIVE, [40], 2, top={fleet.dialect.id_field: "ended"}))
    fleet.abort(engine, NATIVE, "ended")
    fleet.await_steps([engine])
    assert not other.done()


@TOKEN_ROUTES
@STREAMED_OR_NOT
def test_an_abort_through_tailgate_ends_running_and_queued_requests(fleet, route, stream):
    daemon = fleet.daemon(max_inflight=1)
    running = [fleet.begin_endless(daemon, route, stream=stream) for _ in fleet.engines]
    queued = fleet.begin(daemon, *fleet.endless_request(route, stream=stream))
    daemon.await_status(queued=1)
    fleet.abort(daemon)
    counts = [len(assert_aborted_midway(fleet, reply.result()).tokens) for reply in running]
    assert (sample_of(queued.result()).finish, sample_of(queued.result()).tokens) == ("abort", [])
    records = daemon.traces(kind="request")
    assert sorted((r["finish_reason"], r["output_tokens"]) for r in records) == [
        ("abort", n) for n in sorted([0, *counts])
    ]


def test_a_new_label_aborts_everything_on_sglang_unless_it_is_told_not_to(fleet):
    fleet.require("labels")
    fleet.weights_may_differ = True
    engine = fleet.engines[0]
    reply = fleet.begin_endless(engine)
    succeed(engine, "/update_weight_version", {"new_version": "spared", "abort_all_requests": False})
    fleet.await_steps([engine])
    assert not reply.done() and fleet.label(engine) == "spared"
    succeed(engine, "/update_weight_version", {"new_version": "plain"})
    if fleet.kind == "vllm":
        fleet.await_steps([engine])
        assert not reply.done()
    else:
        assert_aborted_midway(fleet, reply.result())
