"""Each generation route, called directly and through tailgate."""

import pytest
from harness import COMPLETIONS, wait_for
from replies import outcome

from .dialects import NATIVE
from .fleet import EACH_ROUTE, PROMPT, SLOTS, STREAMED_OR_NOT, TOKEN_ROUTES
from .samples import assert_made_by, assert_same, sample_of


def test_the_kind_and_capacity_are_detected(fleet):
    replicas = fleet.daemon().status["replicas"]
    found = [(r["name"], r["kind"], r["slots"], r["kv_tokens"], r["state"]) for r in replicas]
    assert found == [(engine.url, fleet.kind, SLOTS, fleet.kv_tokens, "ready") for engine in fleet.engines]


@STREAMED_OR_NOT
@EACH_ROUTE
def test_each_route_gives_what_the_engine_gives(fleet, route, stream):
    daemon, request = fleet.daemon(), fleet.greedy(route, [40, 41, 42], 6, stream, ignore_eos=True)
    reply = daemon.post(*request)
    assert_same(reply, fleet.engines[0].post(*request), fleet.unsteady_field)
    [record] = daemon.traces(kind="request")
    assert (record["output_tokens"], record["tokens_estimated"], record["finish_reason"]) == (6, False, "length")
    if route != NATIVE or stream or fleet.has("whole native usage"):
        whole = outcome(reply)
        assert record["prompt_tokens"] == (whole.get("usage") or whole["meta_info"])["prompt_tokens"]


@TOKEN_ROUTES
def test_an_engine_goes_on_from_anothers_tokens_with_the_same_logprobs(fleet, route):
    first, second = fleet.engines
    whole = sample_of(first.post(*fleet.greedy(route, PROMPT, 12, ignore_eos=True)))
    rest = sample_of(second.post(*fleet.greedy(route, PROMPT + whole.tokens[:5], 7, ignore_eos=True)))
    assert len(whole.logprobs) == 12 and all(logprob <= 0 for logprob in whole.logprobs)
    assert rest.tokens == whole.tokens[5:] and rest.logprobs == pytest.approx(whole.logprobs[5:], abs=1e-3)
    assert_made_by(fleet, "old", PROMPT, whole.tokens)
    assert fleet.greedy_run("new", PROMPT, whole.tokens) < 4


def test_the_highest_limit_is_served_and_a_higher_one_is_refused_before_it_runs(fleet):
    fleet.require("cap of the KV pool")
    engine, daemon = fleet.engines[0], fleet.daemon(cut_every=2)
    tokens = sample_of(engine.post(*fleet.greedy(NATIVE, PROMPT, 5, ignore_eos=True))).tokens
    most = fleet.longest - (0 if fleet.has("limit past the prompt") else len(PROMPT))
    for server in (engine, daemon):
        for route in [COMPLETIONS] if fleet.has("limit past the context") else [COMPLETIONS, NATIVE]:
            fits, too_long = (
                server.post(*fleet.greedy(route, PROMPT, limit, stop_token_ids=tokens[-1:]))
                for limit in (most, most + 1)
            )
            assert (sample_of(fits).finish, too_long.status) == ("stop", 400)
    assert {record["cuts"] for record in daemon.traces(kind="request") if record["status"] == 400} == {0}


@STREAMED_OR_NOT
@EACH_ROUTE
def test_a_client_that_leaves_frees_the_engine(fleet, route, stream):
    engine = fleet.engines[0]
    daemon = fleet.daemon([engine])
    earlier = fleet.begin_endless(engine)  # Left to themselves, this one would end first.
    connection = daemon.send("POST", *fleet.endless_request(route, [40], stream))
    wait_for(lambda: fleet.running() == 2, "both requests to run")
    connection.close()
    daemon.await_status(in_flight=0)
    wait_for(lambda: fleet.running() < 2, "the request to leave the engine")
    fleet.pause(engine, "abort")
    assert sample_of(earlier.result()).finish == "abort"
    assert [record["finish_reason"] for record in daemon.traces(kind="request")] == ["cancelled"]
