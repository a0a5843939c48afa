"""The daemon in front of real vLLM: its routes, cuts, aborts, pauses and syncs."""

import json
import random
import time

import pytest
from harness import CHAT, COMPLETIONS, VLLM_GENERATE, body_for, receive, wait_for
from replies import outcome
from tiny_checkpoint import EOS, greedy_run

STREAMED_OR_NOT = pytest.mark.parametrize("stream", [False, True])
TOKEN_ROUTES = pytest.mark.parametrize("route", [VLLM_GENERATE, COMPLETIONS])


def prompts(count, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(32, 90) for _ in range(rng.randint(3, 9))] for _ in range(count)]


def greedy(route, prompt, max_tokens, stream=False, **sampling):
    top = {"stream_options": {"include_usage": True}} if stream else {}
    top |= {} if route == VLLM_GENERATE else {"return_token_ids": True}
    return body_for(route, prompt, max_tokens, stream=stream, top=top, temperature=0, **sampling)


def first_choice(reply):
    whole = outcome(reply)
    return whole["choice 0"] if reply.frames else whole["choices"][0]


def split_floats(value, floats):
    """Another batch rounds differently, so numbers are compared apart. Engines also differ in their fingerprints."""
    if isinstance(value, dict):
        return {key: split_floats(member, floats) for key, member in value.items() if key != "system_fingerprint"}
    if isinstance(value, list):
        return [split_floats(member, floats) for member in value]
    return floats.append(value) if isinstance(value, float) else value


def assert_same(reply, expected):
    floats, expected_floats = [], []
    assert split_floats(outcome(reply), floats) == split_floats(outcome(expected), expected_floats)
    assert floats == pytest.approx(expected_floats, abs=1e-3)


def test_detection(lab, fleet):
    daemon = fleet.daemon(lab)
    found = [(r["name"], r["kind"], r["slots"], r["kv_tokens"], r["state"]) for r in daemon.status["replicas"]]
    assert found == [
        (fleet.roomy.url, "vllm", 8, 8192, "ready"),
        (f"{fleet.tight.url}#0", "vllm", 8, 320, "ready"),
        (f"{fleet.tight.url}#1", "vllm", 8, 320, "ready"),
    ]


@STREAMED_OR_NOT
@pytest.mark.parametrize("route", [VLLM_GENERATE, COMPLETIONS, CHAT])
def test_each_route_gives_what_the_engine_gives(lab, fleet, route, stream):
    daemon = fleet.daemon(lab)
    body = greedy(route, [40, 41, 42], 6, stream, ignore_eos=True)
    reply = daemon.post(route, body)
    assert_same(reply, fleet.roomy.post(route, body))
    [record] = daemon.traces(kind="request")
    assert (record["output_tokens"], record["tokens_estimated"], record["finish_reason"]) == (6, False, "length")
    assert record["prompt_tokens"] == outcome(reply)["usage"]["prompt_tokens"]


@pytest.mark.parametrize(("route", "status"), [(VLLM_GENERATE, 200), (COMPLETIONS, 400)])
def test_a_limit_beyond_the_context_is_met_as_by_the_simulated_engine(lab, fleet, route, status):
    for server, context in [(fleet.daemon(lab, [fleet.tight], cut_every=2), 256), (lab.engine(), 131072)]:
        reply = server.post(route, greedy(route, [40] * (context - 7), 999, ignore_eos=True))
        assert reply.status == status and (status == 400 or reply.json["usage"]["completion_tokens"] == 7)


def wrong_members(simulated, real, path=""):
    if isinstance(simulated, dict) and isinstance(real, dict):
        for key, member in simulated.items():
            yield from wrong_members(member, real[key], f"{path}.{key}") if key in real else [f"{path}.{key}"]
    elif isinstance(simulated, list) and isinstance(real, list) and simulated and real:
        if not path.endswith("top_logprobs"):
            yield from wrong_members(simulated[0], real[0], f"{path}[]")
    elif type(simulated) is not type(real) and {type(simulated), type(real)} != {int, float}:
        yield f"{path}: {json.dumps(simulated)} for {json.dumps(real)}"


@STREAMED_OR_NOT
@pytest.mark.parametrize("route", [VLLM_GENERATE, COMPLETIONS, CHAT])
def test_the_simulated_engine_sends_nothing_that_the_real_one_does_not(lab, fleet, route, stream):
    if fleet.release != "0.35.0":
        pytest.skip("it simulates 0.35.0")
    body = greedy(route, [40, 41, 42], 4, stream, ignore_eos=True, **({} if route == CHAT else {"logprobs": 1}))
    simulated, real = (engine.post(route, body) for engine in (lab.engine(), fleet.roomy))
    assert not list(wrong_members(outcome(simulated), outcome(real)))


@TOKEN_ROUTES
@STREAMED_OR_NOT
def test_cut_and_moved_generations_equal_uncut_ones(lab, fleet, route, stream):
    daemon = fleet.daemon(lab, cut_every=3, policy="least_in_flight")
    # Half of the bodies may end by themselves. On /v1/completions, the others keep to whole characters.
    whole = {"ignore_eos": True, "allowed_token_ids": list(range(90))}
    bodies = [
        greedy(route, prompt, 14, stream, logprobs=1, **(whole if index % 2 else {"logit_bias": {EOS: 5}}))
        for index, prompt in enumerate(prompts(8))
    ]
    for cut, uncut in zip(daemon.post_all(route, bodies), fleet.roomy.post_all(route, bodies), strict=True):
        assert_same(cut, uncut)
    records = daemon.traces(kind="request")
    assert {record["finish_reason"] for record in records} == {"stop", "length"}
    assert sum(len({placement["replica"] for placement in record["placements"]}) > 1 for record in records) >= 2


@TOKEN_ROUTES
def test_cuts_by_abort_change_nothing(lab, fleet, route):
    body = greedy(route, prompts(1)[0], 100, ignore_eos=True, logprobs=1, allowed_token_ids=list(range(90)))
    began, uncut = time.monotonic(), fleet.roomy.post(route, body)
    seconds = time.monotonic() - began
    for share in (4, 16, 64):  # in case the machine was much busier a moment ago
        daemon = fleet.daemon(lab, [fleet.roomy], cut_after=f"{max(seconds / share, 0.001):.3f}s")
        assert_same(daemon.post(route, body), uncut)
        if daemon.metric("tailgate_cuts_total"):
            return
        daemon.process.stop()
    pytest.fail("nothing was cut")


@TOKEN_ROUTES
def test_a_split_request_with_a_seed_equals_the_engines_own(lab, fleet, route):
    daemon = fleet.daemon(lab, policy="least_in_flight")
    body = greedy(route, [40, 41, 42], 6, n=3, seed=11, ignore_eos=True)
    body.get("sampling_params", body)["temperature"] = 1
    assert_same(daemon.post(route, body), fleet.roomy.post(route, body))
    assert len({record["replica"] for record in daemon.traces(kind="request")}) == 3


@STREAMED_OR_NOT
@pytest.mark.parametrize("route", [VLLM_GENERATE, COMPLETIONS, CHAT])
def test_a_client_that_leaves_frees_the_engine(lab, fleet, route, stream):
    engine = fleet.roomy
    daemon, before = fleet.daemon(lab, [engine]), engine.metric("generation_tokens_total")
    connection = daemon.send("POST", route, greedy(route, [40], 200, stream, ignore_eos=True))
    wait_for(lambda: engine.metric("generation_tokens_total") > before, "its first token")
    connection.close()
    daemon.await_status(in_flight=0)
    assert engine.post("/pause?mode=wait").status == engine.post("/resume").status == 200
    assert engine.metric("generation_tokens_total") < before + 200


@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
def test_requests_wait_through_someone_elses_pause(lab, fleet, mode):
    engine, body = fleet.roomy, greedy(VLLM_GENERATE, [40, 41], 4, ignore_eos=True)
    daemon, expected = fleet.daemon(lab, [engine]), engine.post(VLLM_GENERATE, body)
    assert engine.post(f"/pause?mode={mode}").status == 200
    try:
        at_once = daemon.send("POST", VLLM_GENERATE, body)  # most likely before the daemon knows
        daemon.await_states("paused")
        later = daemon.send("POST", VLLM_GENERATE, body)
        wait_for(lambda: (status := daemon.status)["queued"] + status["in_flight"] == 2, "both requests")
    finally:
        assert engine.post("/resume").status == 200
    assert_same(receive(at_once), expected)
    assert_same(receive(later), expected)


@pytest.fixture
def synced(request, lab, fleet, checkpoints):
    """A daemon whose engines get their first weights and label back afterwards."""
    engines = [fleet.roomy] if getattr(request, "param", None) == "roomy" else None
    daemon = fleet.daemon(lab, engines, policy="least_in_flight")
    yield daemon
    assert daemon.sync("restored", checkpoints[0]).status == 200
    for engine in fleet.engines:
        assert engine.post("/update_weight_version", {"new_version": "default"}).status == 200


LONG_PROMPT = list(range(30, 70))  # more than a block, so that a stale prefix cache would show


def test_a_disk_sync_drains_on_the_old_weights_and_serves_the_new(fleet, synced, checkpoints):
    body = greedy(VLLM_GENERATE, LONG_PROMPT, 60, ignore_eos=True)
    earlier = [synced.send("POST", VLLM_GENERATE, body) for _ in range(3)]
    synced.await_status(in_flight=3)
    assert synced.sync("7", checkpoints[1]).json["outcome"] == "committed"
    waves = {"0": list(map(receive, earlier)), "7": synced.post_all(VLLM_GENERATE, [body] * 3)}
    for (version, replies), right, wrong in zip(waves.items(), checkpoints, checkpoints[::-1], strict=True):
        assert len({reply.headers["X-Tailgate-Replica"] for reply in replies}) == 3
        for reply in replies:
            tokens = first_choice(reply)["token_ids"]
            assert reply.headers["X-Tailgate-Version"] == version
            assert greedy_run(right, LONG_PROMPT, tokens) == 60 and greedy_run(wrong, LONG_PROMPT, tokens) < 3
    assert [engine.get("/weight_info").json["weight_version"] for engine in fleet.engines] == ["7", "7"]


@pytest.mark.parametrize("synced", ["roomy"], indirect=True)  # the other's context is too short for a cut by abort
@pytest.mark.parametrize(("mode", "stream"), [("carry", False), ("keep", False), ("keep", True)])
def test_a_running_sample_goes_on_with_the_new_weights_and_no_stale_cache(fleet, synced, checkpoints, mode, stream):
    length = 60 if fleet.release == "0.35.0" else 400  # some seconds' worth
    prompt, before = LONG_PROMPT, fleet.roomy.metric("generation_tokens_total")
    waiting = synced.send("POST", VLLM_GENERATE, greedy(VLLM_GENERATE, prompt, length, stream, ignore_eos=True))
    wait_for(lambda: fleet.roomy.metric("generation_tokens_total") >= before + 3, "its first tokens")
    assert synced.sync("7", checkpoints[1], mode=mode).json["outcome"] == "committed"
    tokens = first_choice(receive(waiting))["token_ids"]
    [record] = synced.traces(kind="request")
    old, new = record["version_spans"]
    assert (old["version"], new["version"], old["tokens"] + new["tokens"]) == ("0", "7", len(tokens))
    seam = greedy_run(checkpoints[0], prompt, tokens) if old["estimated"] else old["tokens"]
    assert len(tokens) == length and 3 <= seam < length and greedy_run(checkpoints[0], prompt, tokens[:seam]) == seam
    assert greedy_run(checkpoints[1], prompt + tokens[:seam], tokens[seam:]) == length - seam


def test_a_wrong_path_fences_the_engines_until_a_good_sync(lab, synced, checkpoints):
    assert synced.sync("8", lab.folder / "missing").json["outcome"] == "failed_needs_restart"
    assert synced.states == ["fenced"] * 3
    assert synced.sync("9", checkpoints[1]).json["outcome"] == "committed"
    reply = synced.post(VLLM_GENERATE, greedy(VLLM_GENERATE, [40, 41], 5, ignore_eos=True))
    assert greedy_run(checkpoints[1], [40, 41], first_choice(reply)["token_ids"]) == 5
