"""A generation that is cut reads as one that was not, and ends where that one ends."""

import time

import pytest
from harness import wait_for
from replies import outcome

from .dialects import NATIVE, metric, succeed
from .fleet import PROMPT, STREAMED_OR_NOT, TOKEN_ROUTES, prompts
from .samples import assert_made_by, assert_same, sample_of

SGLANGS_ABORTS = "sglang:num_aborted_requests_total"
ENDINGS = pytest.mark.parametrize("ending", ["end token", "stop token"])


def way_to_end(fleet, ending, lengths):
    """Returns a prompt, the sampling fields that end its sample after one of these lengths, and that sample."""
    for prompt in prompts(40):
        if ending == "end token":
            sampling = {"logit_bias": {fleet.end_token: 5}}
            sample = sample_of(fleet.engines[0].post(*fleet.greedy(NATIVE, prompt, max(lengths) + 1, **sampling)))
            if sample.tokens[-1] == fleet.end_token and len(sample.tokens) in lengths:
                return prompt, sampling, sample.tokens
            continue
        tokens = sample_of(fleet.engines[0].post(*fleet.greedy(NATIVE, prompt, max(lengths)))).tokens
        for length in lengths:
            if length < len(tokens) and tokens[length - 1] not in tokens[: length - 1]:
                return prompt, {"stop_token_ids": [tokens[length - 1]]}, tokens[:length]
    raise AssertionError("no prompt has such a sample")


def varied_requests(fleet, route, stream):
    """Half of the samples may end by themselves, and the others reach their limit."""
    ways = [{"logit_bias": {fleet.end_token: 5}}, {"logit_bias": {fleet.end_token: -20}, "ignore_eos": True}]
    return [fleet.greedy(route, prompt, 14, stream, **ways[index % 2]) for index, prompt in enumerate(prompts(8))]


@TOKEN_ROUTES
@STREAMED_OR_NOT
def test_cut_and_moved_generations_equal_uncut_ones(fleet, route, stream):
    daemon, requests = fleet.daemon(cut_every=3), varied_requests(fleet, route, stream)
    for cut, uncut in zip(fleet.post_all(daemon, requests), fleet.post_all(fleet.engines[0], requests), strict=True):
        assert_same(cut, uncut, fleet.unsteady_field)
    records = daemon.traces(kind="request")
    assert {record["finish_reason"] for record in records} == {"stop", "length"}
    assert all(record["cuts"] for record in records if record["output_tokens"] > 3)


@TOKEN_ROUTES
def test_a_cut_sample_that_runs_over_its_end_tokens_equals_an_uncut_one(fleet, route):
    daemon, sampling = fleet.daemon(cut_every=3), {"logit_bias": {fleet.end_token: 5}, "ignore_eos": True}
    requests = [fleet.greedy(route, prompt, 14, **sampling) for prompt in prompts(8)]
    for cut, uncut in zip(fleet.post_all(daemon, requests), fleet.post_all(fleet.engines[0], requests), strict=True):
        assert_same(cut, uncut)


@TOKEN_ROUTES
def test_a_cut_after_any_token_changes_nothing(fleet, route):
    """A real engine's random bytes break off in the middle of characters at every turn."""
    request = fleet.greedy(route, PROMPT, 60, ignore_eos=True)
    assert_same(fleet.daemon(cut_every=1).post(*request), fleet.engines[0].post(*request))


def replace_engine(daemon, leaving, staying):
    succeed(daemon, "/tailgate/v1/replicas", {"action": "add", "url": staying.url})
    daemon.await_states("ready", "ready")
    succeed(daemon, "/tailgate/v1/replicas", {"action": "drain", "url": leaving.url})


def moved_sample(fleet, daemon, reply):
    """Returns the sample, having checked that each engine made a part of it."""
    sample, [record] = sample_of(reply), daemon.traces(kind="request")
    assert {p["replica"] for p in record["placements"] if p["output_tokens"]} == {e.url for e in fleet.engines}
    assert sum(p["output_tokens"] for p in record["placements"]) == len(sample.tokens) == len(sample.logprobs)
    return sample


@TOKEN_ROUTES
def test_an_abort_moves_a_sample_off_a_drained_engine_with_all_its_tokens(fleet, route):
    fleet.require("aborts")
    leaving, staying = fleet.engines
    daemon = fleet.daemon([leaving])
    reply = fleet.begin_endless(daemon, route)
    replace_engine(daemon, leaving, staying)
    wait_for(lambda: fleet.dialect.running(staying), "the sample to move")
    fleet.await_steps([staying])
    fleet.abort(daemon)
    assert_made_by(fleet, "old", PROMPT, moved_sample(fleet, daemon, reply.result()).tokens)


@TOKEN_ROUTES
def test_a_limit_moves_a_stream_off_a_drained_engine_with_all_its_tokens(fleet, route):
    leaving, staying = fleet.engines
    succeed(staying, *fleet.dialect.reload_call(fleet.checkpoint("ending")))
    daemon = fleet.daemon([leaving], cut_every=4)
    reply = fleet.begin(daemon, *fleet.endless_request(route, stream=True))
    daemon.await_status(in_flight=1)
    replace_engine(daemon, leaving, staying)
    *earlier, last = moved_sample(fleet, daemon, reply.result()).tokens
    assert_made_by(fleet, "old", PROMPT, earlier)
    assert last == fleet.end_token


@TOKEN_ROUTES
def test_cuts_by_abort_change_nothing(fleet, route):
    fleet.require("aborts")
    engine = fleet.engines[0]
    prompt, sampling, tokens = way_to_end(fleet, "stop token", range(10, 40))
    requests = [fleet.greedy(route, prompt, 60, **sampling), fleet.greedy(route, PROMPT, 60, ignore_eos=True)]
    began, uncut = time.monotonic(), fleet.post_all(engine, requests)
    seconds = time.monotonic() - began
    for share in (6, 24, 96, 384):  # The machine may have been much busier a moment ago.
        daemon = fleet.daemon([engine], cut_after=f"{max(seconds / share, 0.001):.3f}s")
        for cut, expected in zip(fleet.post_all(daemon, requests), uncut, strict=True):
            assert_same(cut, expected)
        if daemon.metric("tailgate_cuts_total"):
            break
    assert daemon.metric("tailgate_cuts_total") and sample_of(uncut[0]).tokens == tokens


@ENDINGS
def test_an_engine_says_stop_when_a_sample_ends_on_its_limit(fleet, ending):
    prompt, sampling, tokens = way_to_end(fleet, ending, range(4, 12))
    short, exact = (
        sample_of(fleet.engines[0].post(*fleet.greedy(NATIVE, prompt, limit, **sampling)))
        for limit in (len(tokens) - 1, len(tokens))
    )
    assert (short.tokens, short.finish, exact.tokens) == (tokens[:-1], "length", tokens)
    assert exact.finish == ("stop" if fleet.has("end before limit") else "length")


@ENDINGS
@pytest.mark.parametrize("lands", [-1, 0, 1], ids=["before", "on", "after"])
def test_no_sample_goes_past_its_end_wherever_a_limit_lands(fleet, ending, lands):
    prompt, sampling, tokens = way_to_end(fleet, ending, range(4, 12))
    daemon = fleet.daemon(cut_every=len(tokens) + lands)
    routes = [NATIVE, "/v1/completions"] if fleet.has("completion ids") else [NATIVE]
    requests = [fleet.greedy(route, prompt, 50, stream, **sampling) for route in routes for stream in (False, True)]
    for cut, uncut in zip(fleet.post_all(daemon, requests), fleet.post_all(fleet.engines[0], requests), strict=True):
        assert_same(cut, uncut, fleet.unsteady_field)
        assert sample_of(cut).tokens == tokens
    assert lands >= 0 or all(record["cuts"] for record in daemon.traces(kind="request"))


def freeze_before_the_end(fleet, engine):
    """Freezes the engine, so that the next step of whatever it runs draws the end token."""
    fleet.pause(engine, "in_place")
    succeed(engine, *fleet.dialect.reload_call(fleet.checkpoint("ending")))


def test_only_sglang_runs_a_step_after_an_abort_and_it_hides_the_end(fleet):
    fleet.require("aborts")
    engine = fleet.engines[0]
    reply = fleet.begin_endless(engine, name="doomed")
    freeze_before_the_end(fleet, engine)
    fleet.abort(engine, NATIVE, "doomed")
    fleet.resume(engine)
    sample = sample_of(reply.result())
    assert (sample.finish, sample.tokens[-1] == fleet.end_token) == ("abort", fleet.kind == "sglang")


@TOKEN_ROUTES
@pytest.mark.parametrize("lands", ["before", "on"])
def test_no_sample_goes_past_its_end_wherever_an_abort_lands(fleet, route, lands):
    fleet.require("aborts")
    leaving, staying = fleet.engines
    succeed(staying, *fleet.dialect.reload_call(fleet.checkpoint("ending")))
    daemon = fleet.daemon([leaving], poll_interval="1h")  # It must not learn of the pause.
    reply = fleet.begin_endless(daemon, route)
    if lands == "on":
        freeze_before_the_end(fleet, leaving)
    else:
        fleet.pause(leaving, "in_place")
    aborts = metric(leaving, SGLANGS_ABORTS)
    replace_engine(daemon, leaving, staying)
    wait_for(lambda: reply.done() or metric(leaving, SGLANGS_ABORTS) > aborts, "the abort to arrive")
    fleet.resume(leaving)
    sample = sample_of(reply.result())
    assert (sample.finish, sample.tokens.index(fleet.end_token)) == ("stop", len(sample.tokens) - 1)
    assert len(sample.logprobs) == len(sample.tokens)
    assert_made_by(fleet, "old", PROMPT, sample.tokens[:-1])


def test_the_cached_tokens_of_a_cut_sample_are_those_of_its_prompt(fleet):
    fleet.require("cached tokens")
    engine, request = fleet.engines[0], fleet.greedy(NATIVE, PROMPT, 12, ignore_eos=True)
    daemon, found = fleet.daemon([engine], cut_every=3), []
    for server in (engine, daemon):
        wait_for(lambda: fleet.flush(engine), "an empty cache")
        found.append(outcome(server.post(*request))["meta_info"])
    resumed = fleet.greedy(NATIVE, PROMPT + sample_of(engine.post(*request)).tokens[:5], 1)
    warm = outcome(engine.post(*resumed))["meta_info"]
    assert [(meta["cached_tokens"], meta["cached_tokens_details"]) for meta in found] == [(0, None)] * 2
    assert warm["cached_tokens"] > 0 and warm["cached_tokens_details"] == {"device": warm["cached_tokens"], "host": 0}
