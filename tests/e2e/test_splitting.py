"""Requests with several choices, and whole waves in one call."""

import io
import json

import msgpack
import pytest
from harness import CHAT, COMPLETIONS, SGLANG_GENERATE, VLLM_GENERATE, body_for, receive, wait_for
from replies import outcome
from scripted import ScriptedEngine

WAVES = "/tailgate/v1/waves"
BATCH = [[301, 302], [303], [304, 305, 306]]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("cut_every", ["none", 6])
@pytest.mark.parametrize(
    ("dialect", "route", "change", "samples"),
    [
        ("vllm", VLLM_GENERATE, {"n": 4, "seed": 3, "logprobs": 0}, 4),
        ("vllm", CHAT, {"n": 3, "seed": 3}, 3),
        ("vllm", COMPLETIONS, {"n": 2, "seed": 3, "top": {"prompt": BATCH, "return_token_ids": True}}, 6),
        ("vllm", COMPLETIONS, {"temperature": 0, "logprobs": 1, "top": {"prompt": BATCH}}, 3),
        ("vllm", COMPLETIONS, {"temperature": 0, "top": {"prompt": ['a "b"', "c,d"]}}, 2),
        ("sglang", COMPLETIONS, {"n": 2, "temperature": 0, "top": {"prompt": BATCH}}, 6),
        ("sglang", SGLANG_GENERATE, {"n": 2, "temperature": 0, "top": {"input_ids": BATCH, "return_logprob": True}}, 6),
        ("sglang", SGLANG_GENERATE, {"temperature": 0, "top": {"input_ids": BATCH[:1]}}, 1),
    ],
)
def test_a_split_request_equals_the_engines_own_reply(lab, dialect, route, change, samples, cut_every, stream):
    engines = lab.engines(2, dialect=dialect, speed=200)
    daemon = lab.daemon(engines, cut_every=cut_every, policy="fcfs")
    body = body_for(route, stream=stream, **change) | ({"stream_options": {"include_usage": True}} if stream else {})
    assert outcome(daemon.post(route, body)) == outcome(engines[0].post(route, body))
    records = daemon.traces(kind="request")
    assert (
        sorted(record["choice"] for record in records) == list(range(samples)) and len({r["id"] for r in records}) == 1
    )
    assert len({record["placements"][0]["replica"] for record in records}) == min(samples, 2)


@pytest.mark.parametrize(
    ("dialect", "route", "change", "settings", "reason"),
    [
        ("sglang", SGLANG_GENERATE, {"sampling_seed": 1}, {}, "field sampling_seed"),
        ("sglang", COMPLETIONS, {"seed": 1}, {}, "field seed"),
        ("sglang", SGLANG_GENERATE, {"top": {"lora_path": ["a"]}}, {}, "field lora_path"),
        ("vllm", COMPLETIONS, {"use_beam_search": True}, {}, "field use_beam_search"),
        ("vllm", COMPLETIONS, {}, {"split": "off"}, "splitting is off"),
    ],
)
def test_what_cannot_be_split_runs_whole_and_takes_a_slot_for_each_choice(
    lab, dialect, route, change, settings, reason
):
    engine = lab.engine(dialect=dialect, slots=4, faults="stall")
    daemon = lab.daemon([engine], **settings)
    clients = [daemon.send("POST", route, body_for(route, n=3, **change)) for _ in range(2)]
    daemon.await_status(in_flight=3, queued=1)
    engine.fault("")
    assert {receive(client).status for client in clients} == {200}
    assert [(r["sequences"], r["whole_because"]) for r in daemon.traces(kind="request")] == [(3, reason)] * 2


def test_one_choice_that_fails_stops_the_others(lab):
    engine = lab.engine(faults="stall,error:1")
    daemon = lab.daemon([engine])
    assert daemon.post(COMPLETIONS, body_for(COMPLETIONS, n=4)).status == 500
    wait_for(lambda: engine.state["generations"] == 0)
    assert sorted(r["finish_reason"] for r in daemon.traces(kind="request")) == ["cancelled"] * 3 + ["error"]


def item(prompt, **more):
    return {"body": body_for(VLLM_GENERATE, prompt, logprobs=0, temperature=0)} | more


@pytest.mark.threads
@pytest.mark.parametrize("packed", [False, True])
def test_a_wave_in_one_call(lab, packed):
    engine = lab.engine()
    daemon = lab.daemon([engine], policy="exact_length_lpt", max_inflight=1)
    requests = [item([1], samples=2, group=7, exact_tokens=[5, 30]), item([2], exact_tokens=20, group="b")]
    requests.append({"route": CHAT, "body": body_for(CHAT, max_tokens=10**6), "exact_tokens": 1})
    wave = {"wave": "step 1", "route": VLLM_GENERATE, "requests": requests}
    if packed:
        reply = daemon.post(WAVES, msgpack.packb(wave), {"Content-Type": "application/msgpack"})
        *results, done = msgpack.Unpacker(io.BytesIO(reply.body))
    else:
        *results, done = map(json.loads, daemon.post(WAVES, wave).body.splitlines())
    assert [(r["index"], r["sample"], r["status"]) for r in results] == [
        (0, 1, 200),
        (1, 0, 200),
        (0, 0, 200),
        (2, 0, 400),
    ]
    assert done == {"done": True, "wave": "step 1", "samples": 4, "failed": 1}
    assert results[1]["body"]["choices"] == engine.post(VLLM_GENERATE, requests[1]["body"]).json["choices"]
    assert (results[0]["replica"], results[0]["version"]) == (engine.url, "0")
    assert [(r["wave"], r["group"]) for r in daemon.traces(kind="request")[:3]] == [
        ("step 1", group) for group in "7b7"
    ]


def test_results_stream_as_they_finish_and_leaving_cancels_the_rest(lab):
    engine = ScriptedEngine(lab, "vllm")
    daemon = lab.daemon([engine], max_inflight=2, policy="fcfs")
    body = body_for(COMPLETIONS, seed=10)
    client = daemon.send("POST", WAVES, {"route": COMPLETIONS, "requests": [{"body": body, "samples": 5}]})
    response, calls = client.getresponse(), [engine.next_call(), engine.next_call()]
    assert sorted(call.json["seed"] for call in calls) == [10, 11]
    calls[1].reply(b'{\n"choices": [{"x": -Infinity}]}')
    assert json.loads(response.readline())["body"] == {"choices": [{"x": float("-inf")}]}
    response.close()
    client.close()
    daemon.await_status(queued=0, in_flight=0)


@pytest.mark.parametrize(
    ("bad", "named"),
    [
        ({"samples": 2}, "requests[1]: the field body is missing"),
        (item([1], samples=0), "requests[1]: the field samples"),
        (item([1], smples=2), 'requests[1]: unknown field "smples"'),
        (item([1], samples=2, exact_tokens=[1]), "requests[1]: the field exact_tokens has 1 entries for 2"),
        ({"body": {"token_ids": "x"}}, "requests[1]: in its body, the field token_ids"),
        ({"body": body_for(VLLM_GENERATE, stream=True)}, "requests[1]: its body must be one prompt"),
        (item([1], route="/x"), "requests[1]: the field route must be one of"),
        ({"body": body_for(SGLANG_GENERATE), "route": SGLANG_GENERATE}, "requests[1]: no engine"),
        (3, "requests[1]: it must be an object"),
    ],
)
def test_one_bad_item_is_reported_by_its_index_before_any_work(lab, bad, named):
    engine = lab.engine()
    daemon = lab.daemon([engine])
    reply = daemon.post(WAVES, {"route": VLLM_GENERATE, "requests": [item([1]), bad]})
    assert reply.status == 400 and named in reply.error
    assert engine.state["calls"] == [0] and not daemon.traces(kind="request")


def test_bad_msgpack_is_named(lab):
    daemon = lab.daemon(lab.engines(1))
    cases = {
        b"\xdd\xff\xff\xff\xff": "ends too soon",
        b"\xc1": "unknown type",
        b"\x80\x80": "byte offset 1",
        b"\xc4\x01a": "binary",
        b"\x91" * 99 + b"\x01": "deeper",
        b"\x80": "field requests",
    }
    for body, named in cases.items():
        reply = daemon.post(WAVES, body, {"Content-Type": "application/x-msgpack"})
        assert reply.status == 400 and named in reply.error


def test_usage_is_summed_over_the_choices(lab):
    engine = ScriptedEngine(lab, "sglang")
    client = lab.daemon([engine]).send("POST", CHAT, body_for(CHAT, n=3))
    usage = {"prompt_tokens": 5, "completion_tokens": 9, "total_tokens": 14, "reasoning_tokens": 8}
    for _ in range(3):
        engine.next_call().reply({"choices": [{"index": 0}], "usage": usage})
    assert receive(client).json["usage"] == {
        "prompt_tokens": 5,
        "completion_tokens": 27,
        "total_tokens": 32,
        "reasoning_tokens": 24,
    }
