"""What becomes of earlier requests: rolling, carry, keep, a drain's deadline, and the limit on staleness."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import COMPLETIONS, SGLANG_GENERATE, VLLM_GENERATE, body_for, receive, wait_for
from real_servers import Llama
from tiny_model import BOS, FIRST_PIECE, write_model

SYNC = "/tailgate/v1/sync"
ROUTES = {"vllm": VLLM_GENERATE, "sglang": SGLANG_GENERATE}
DIALECTS = pytest.mark.parametrize("dialect", ROUTES)
PROMPT, LONG = [11, 12, 13], 4000


def begin_sync(daemon, version, mode):
    return daemon.send("POST", SYNC, {"version": version, "path": f"/weights/{version}", "mode": mode})


def generate(server, route, prompt=PROMPT, tokens=LONG, **more):
    return server.send("POST", route, body_for(route, prompt, tokens, temperature=0, ignore_eos=True, **more))


def ids(reply):
    assert reply.status == 200, reply.body
    return reply.json["output_ids"] if "output_ids" in reply.json else reply.json["choices"][0]["token_ids"]


def version(reply):
    return reply.headers["X-Tailgate-Version"]


def spans(reply):
    return json.loads(reply.headers.get("X-Tailgate-Version-Spans", "[]"))


def reference(lab, dialect, weights):
    """An engine of its own that holds these weights."""
    engine = lab.engine(dialect=dialect)
    if weights != "0":
        assert lab.daemon([engine], state_dir=lab.folder / f"reference-{weights}").sync(weights).status == 200
    return engine


def await_tokens(daemon):
    """Until the engines have made some more."""
    wait_for(lambda: all(replica["running"] for replica in daemon.status["replicas"]))
    polls = len(daemon.traces(kind="step"))
    wait_for(lambda: len(daemon.traces(kind="step")) > polls + 1)


@DIALECTS
def test_carry_resumes_from_the_exact_tokens_on_the_new_weights(lab, dialect):
    route, daemon = ROUTES[dialect], lab.daemon([lab.engine(dialect=dialect, speed=10, slots=1)], policy="fcfs")
    running = generate(daemon, route)
    await_tokens(daemon)
    queued = generate(daemon, route, [5], 20)
    daemon.await_status(queued=1)
    assert receive(begin_sync(daemon, 1, "carry")).status == 200
    reply, waited = receive(running), receive(queued)
    old, new = spans(reply)
    assert (old["version"], new["version"], old["estimated"], old["tokens"] + new["tokens"]) == ("0", "1", False, LONG)
    first = ids(receive(generate(reference(lab, dialect, "0"), route, tokens=old["tokens"])))
    rest = ids(receive(generate(reference(lab, dialect, "1"), route, PROMPT + first, new["tokens"])))
    assert ids(reply) == first + rest and (version(reply), version(waited), spans(waited)) == ("1", "1", [])
    record = next(r for r in daemon.traces(kind="request") if r["output_tokens"] == LONG)
    assert (record["version_spans"], record["staleness"], record["redraws"]) == ([old, new], 1, 0)


def test_carry_lets_a_request_that_cannot_be_cut_finish(lab):
    engine = lab.engine(faults="stall")
    daemon = lab.daemon([engine])
    penalised = generate(daemon, VLLM_GENERATE, tokens=50, presence_penalty=1)
    daemon.await_status(in_flight=1)
    sync = begin_sync(daemon, 1, "carry")
    daemon.await_status(admission="closed")
    engine.fault("")
    reply = receive(penalised)
    assert (version(reply), spans(reply), len(ids(reply)), engine.state["aborts"]) == ("0", [], 50, 0)
    assert receive(sync).status == 200


def test_the_choices_of_a_carried_request_and_of_a_wave_report_their_spans(lab):
    daemon = lab.daemon([lab.engine(speed=10)])
    body = body_for(COMPLETIONS, max_tokens=LONG, ignore_eos=True, return_token_ids=True)
    split = daemon.send("POST", COMPLETIONS, body | {"n": 2})
    wave = daemon.send("POST", "/tailgate/v1/waves", {"route": COMPLETIONS, "requests": [{"body": body}]})
    daemon.await_status(in_flight=3)
    await_tokens(daemon)
    assert receive(begin_sync(daemon, 1, "carry")).status == 200
    for found, total in [
        (spans(receive(split)), 2 * LONG),
        (json.loads(receive(wave).body.splitlines()[0])["version_spans"], LONG),
    ]:
        assert [span["version"] for span in found] == ["0", "1"] and sum(span["tokens"] for span in found) == total


@DIALECTS
def test_keep_freezes_requests_in_the_engine(lab, dialect):
    engine = lab.engine(dialect=dialect, speed=10)
    daemon = lab.daemon([engine])
    running = generate(daemon, ROUTES[dialect], presence_penalty=1)
    await_tokens(daemon)
    assert receive(begin_sync(daemon, 1, "keep")).status == 200 and daemon.status["in_flight"] == 1
    reply = receive(running)
    assert [(span["version"], span["estimated"]) for span in spans(reply)] == [("0", False), ("1", False)]
    assert sum(span["tokens"] for span in spans(reply)) == len(ids(reply)) == LONG
    assert engine.state.items() >= {"calls": [1], "aborts": 0, "flushes": 1, "paused": False}.items()


def test_requests_that_froze_in_an_engine_whose_update_failed_are_placed_again(lab):
    bad, good = lab.engine(faults="reload_fails,stall"), lab.engine()
    daemon = lab.daemon([bad])
    client = generate(daemon, VLLM_GENERATE, tokens=30)
    daemon.await_status(in_flight=1)
    daemon.post("/tailgate/v1/replicas", {"action": "add", "url": good.url})
    (seen := lab.folder / "model.safetensors").touch()  # A checkpoint that the daemon sees goes to both at once.
    assert daemon.sync(1, seen, mode="keep").json["outcome"] == "partially_committed"
    reply = receive(client)
    assert (reply.headers["X-Tailgate-Replica"], version(reply), spans(reply)) == (good.url, "1", [])


@pytest.mark.parametrize("mode", ["carry", "keep"])
def test_a_sample_at_the_limit_of_staleness_finishes_before_the_next_sync(lab, mode):
    daemon = lab.daemon([lab.engine(speed=10)], max_staleness=1)
    running = generate(daemon, VLLM_GENERATE)
    for step in (1, 2):
        await_tokens(daemon)
        assert receive(begin_sync(daemon, step, mode)).status == 200
        assert daemon.status["in_flight"] + daemon.status["queued"] == 2 - step
    assert [span["version"] for span in spans(receive(running))] == ["0", "1"]


def test_rolling_serves_the_next_wave_while_a_straggler_finishes(lab):
    slow, *others = [lab.engine(faults="stall") for _ in range(3)]
    daemon = lab.daemon([slow, *others], policy="least_in_flight")
    straggler = generate(daemon, VLLM_GENERATE, tokens=30)
    daemon.await_status(in_flight=1)
    for engine in others:
        engine.fault("")
    sync = begin_sync(daemon, 1, "rolling")
    daemon.await_status(version="1", admission="open")
    later = [receive(generate(daemon, VLLM_GENERATE, tokens=30)) for _ in range(4)]
    assert [replica["version"] for replica in daemon.status["replicas"]] == ["0", "1", "1"]
    assert {version(reply) for reply in later} == {"1"} and slow.state["calls"] == [1]
    assert slow.url in daemon.status["waiting_for"] and daemon.sync(2).status == 409
    slow.fault("")
    old = receive(straggler)
    assert version(old) == "0" and ids(old) != ids(later[0]) and receive(sync).json["outcome"] == "committed"
    assert [engine.state["reloads"] for engine in (slow, *others)] == [1, 1, 1]


def test_rolling_gathers_earlier_requests_onto_fewer_replicas(lab):
    daemon = lab.daemon(lab.engines(2, speed=10), policy="least_in_flight")
    earlier = [generate(daemon, VLLM_GENERATE, [i]) for i in range(2)]
    await_tokens(daemon)
    sync = begin_sync(daemon, 1, "rolling")
    wait_for(lambda: (status := daemon.status)["admission"] == "closed" or status["version"] == "1")  # It soon reopens.
    later = [generate(daemon, VLLM_GENERATE, [i], 10) for i in range(8)]
    assert {version(receive(client)) for client in later} == {"1"}
    truth = reference(lab, "vllm", "0")
    for prompt, reply in enumerate(map(receive, earlier)):
        assert (version(reply), spans(reply)) == ("0", []) and ids(reply) == ids(
            receive(generate(truth, VLLM_GENERATE, [prompt]))
        )
    records = daemon.traces(kind="request")
    assert receive(sync).status == 200 and sorted(record["cuts"] for record in records[-2:]) == [0, 1]


def test_rolling_stops_if_its_first_engines_cannot_load_the_weights(lab):
    busy, idle = lab.engine(faults="stall"), lab.engine(faults="reload_fails")
    daemon = lab.daemon([busy, idle], policy="least_in_flight")
    client = generate(daemon, VLLM_GENERATE, tokens=30)
    daemon.await_status(in_flight=1)
    reply = receive(begin_sync(daemon, 1, "rolling"))
    assert [replica["result"] for replica in reply.json["replicas"]] == ["untouched", "failed"]
    busy.fault("")
    assert version(receive(client)) == daemon.status["version"] == "0" and daemon.states == ["ready", "fenced"]


def test_a_drain_can_escalate_to_carrying_its_holdouts(lab):
    daemon = lab.daemon([lab.engine(speed=10)], drain_timeout="500ms", drain_escalation="carry")
    client = generate(daemon, VLLM_GENERATE, tokens=2 * LONG)
    await_tokens(daemon)
    assert daemon.sync(1).status == 200
    daemon.await_log("escalates to carry")
    assert [span["version"] for span in spans(receive(client))] == ["0", "1"]


def test_a_drain_can_escalate_to_ending_its_holdouts(lab):
    engine = lab.engine(faults="stall", slots=1)
    daemon = lab.daemon([engine], drain_timeout="100ms", drain_escalation="abort_requests")
    stuck = generate(daemon, VLLM_GENERATE, tokens=30)
    daemon.await_status(in_flight=1)
    queued = generate(daemon, VLLM_GENERATE, tokens=30)
    daemon.await_status(queued=1)
    assert daemon.sync(1).status == 200 and receive(stuck).json["error"]["code"] == "sync_deadline"
    engine.fault("")
    assert version(receive(queued)) == "1"


@pytest.mark.parametrize("mode", ["rolling", "carry"])
def test_on_real_llama_servers_under_load_each_token_is_of_the_version_that_is_claimed(lab, mode):
    engines = [Llama(lab, router=True) for _ in range(3)]
    daemon = lab.daemon(engines, cut_every=16)
    over, replies = threading.Event(), []
    prompts = itertools.cycle([[BOS, FIRST_PIECE + i] for i in range(5)])

    def client():
        while not over.is_set():
            body = {
                "model": "tiny",
                "prompt": next(prompts),
                "max_tokens": 96,
                "temperature": 0,
                "ignore_eos": True,
                "logprobs": 1,
            }
            replies.append((body["prompt"], daemon.post(COMPLETIONS, body)))

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(client) for _ in range(8)]
        try:
            for step in (1, 2):
                wait_for(lambda old=str(step - 1): sum(version(reply) == old for _, reply in replies) >= 4)
                reply = daemon.sync(step, write_model(lab.folder / f"{step}.gguf", 1 + step), mode=mode)
                assert reply.status == 200, reply.body
        finally:
            over.set()
    for finished in clients:
        finished.result()

    truths, known = {str(step): Llama(lab, seed=1 + step) for step in range(3)}, {}

    def greedy(weights, prompt, count):
        body = {"prompt": prompt, "n_predict": count, "temperature": 0, "ignore_eos": True, "return_tokens": True}
        key = (weights, *prompt, count)
        return known.get(key) or known.setdefault(key, truths[weights].post("/completion", body).json["tokens"])

    for prompt, reply in replies:
        expected = []
        for span in spans(reply) or [{"version": version(reply), "tokens": 96}]:
            expected += greedy(span["version"], prompt + expected, span["tokens"])
        assert [entry["id"] for entry in reply.json["choices"][0]["logprobs"]["content"]] == expected
    assert any(spans(reply) for _, reply in replies) == (mode == "carry")
    assert len({tuple(greedy(weights, replies[0][0], 96)) for weights in truths}) == 3
    assert "cannot freeze" in daemon.sync(3, lab.folder / "2.gguf", mode="keep").error
