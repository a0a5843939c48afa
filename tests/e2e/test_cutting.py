"""A generation that is cut reads as one that was not. The simulated engines are deterministic at temperature 0."""

import base64
import io
import json
import random

import numpy
import pytest
from harness import CHAT, COMPLETIONS, SGLANG_GENERATE, VLLM_GENERATE, body_for, lasting, receive, wait_for
from http_stub import SAMPLE
from replies import outcome
from scripted import ScriptedEngine

DIALECTS = [("vllm", VLLM_GENERATE), ("vllm", COMPLETIONS), ("sglang", SGLANG_GENERATE), ("sglang", COMPLETIONS)]
EVERY_DIALECT = pytest.mark.parametrize(("dialect", "route"), DIALECTS)
ASK_FOR_ALL = {"return_token_ids": True, "return_logprob": True}


def random_body(rng, route, stream):
    sampling, top = {"temperature": 0, "ignore_eos": rng.random() < 0.2}, {}
    max_tokens = rng.choice([2000, rng.randint(1, 90)]) if not sampling["ignore_eos"] else rng.randint(1, 90)
    if rng.random() < 0.3:
        sampling["min_new_tokens" if route == SGLANG_GENERATE else "min_tokens"] = rng.randint(0, min(max_tokens, 70))
    if route == SGLANG_GENERATE:
        top = {"return_logprob": rng.random() < 0.8, "return_routed_experts": rng.random() < 0.5}
    else:
        sampling["logprobs"] = rng.choice([0, 1, 1, None])
        sampling |= {"routed_experts_prompt_start": rng.randint(0, 2)} if rng.random() < 0.5 else {}
        top = {"stream_options": {"include_usage": True}} if stream and rng.random() < 0.7 else {}
        top |= {"return_token_ids": rng.random() < 0.5} if route == COMPLETIONS else {}
    prompt = [rng.randrange(300, 900) for _ in range(rng.randint(2, 9))]
    return body_for(route, prompt, max_tokens, stream=stream, top=top, **sampling)


@EVERY_DIALECT
@pytest.mark.parametrize("stream", [False, True])
def test_cuts_at_random_points_change_nothing(lab, dialect, route, stream):
    rng, cuts = random.Random(f"{dialect}{route}{stream}"), 0
    engines = lab.engines(2, dialect=dialect, speed=100)
    for every in [1, 6, 7, rng.randint(2, 5), rng.randint(8, 40)]:
        daemon = lab.daemon(engines, cut_every=every, policy="least_in_flight")
        bodies = [random_body(rng, route, stream) for _ in range(24)]
        for body, cut, whole in zip(
            bodies, daemon.post_all(route, bodies), engines[0].post_all(route, bodies), strict=True
        ):
            expected = outcome(whole)
            assert outcome(cut) == expected, (every, body)
        records = daemon.traces(kind="request")[-len(bodies) :]
        assert all(record["cuts"] >= (record["output_tokens"] - 1) // max(every, 16) for record in records)
        assert all(
            sum(p["output_tokens"] for p in record["placements"]) == record["output_tokens"] for record in records
        )
        cuts += sum(record["cuts"] for record in records)
        daemon.process.stop()
    assert cuts > 500


@EVERY_DIALECT
def test_cuts_by_abort_change_nothing(lab, dialect, route):
    rng = random.Random(f"{dialect}{route}")
    engines = lab.engines(2, dialect=dialect, speed=10)
    daemon = lab.daemon(engines, cut_after="4ms", policy="least_in_flight")
    bodies = [
        random_body(rng, route, False) | {"return_routed_experts": False, "return_token_ids": True} for _ in range(24)
    ]
    wholes = engines[0].post_all(route, bodies)

    def enough_were_cut():
        """On a busy machine most samples end before their abort arrives, so it may take several rounds."""
        for body, cut, whole in zip(bodies, daemon.post_all(route, bodies), wholes, strict=True):
            assert outcome(cut) == outcome(whole), body
        return daemon.metric("tailgate_cuts_total") > len(bodies) and engines[1].state["aborts"]

    wait_for(enough_were_cut, "more cuts than there are samples")


def test_joined_experts_are_a_numpy_file(lab):
    daemon = lab.daemon(lab.engines(1), cut_every=10)
    reply = daemon.post(VLLM_GENERATE, body_for(VLLM_GENERATE, routed_experts_prompt_start=0), lasting(120))
    experts = numpy.load(io.BytesIO(base64.b64decode(reply.json["choices"][0]["routed_experts"])))
    assert experts.shape == (3 + 120 - 1, 2, 2) and daemon.traces(kind="request")[0]["cuts"] == 11


@EVERY_DIALECT
@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_ends_before_its_cut_passes_byte_for_byte(lab, dialect, route, stream):
    engine = lab.engine(dialect=dialect, speed=1e9)
    daemon = lab.daemon([engine], cut_every=50)
    body = body_for(route, stream=stream, top={"rid" if dialect == "sglang" else "request_id": "same"})
    assert daemon.post(route, body, lasting(30)).body == engine.post(route, body, lasting(30)).body
    assert daemon.traces(kind="request")[0]["whole_because"] is None


@pytest.mark.parametrize(
    ("dialect", "route", "change", "reason"),
    [
        ("vllm", VLLM_GENERATE, {"stop": ["x"], "stream": True}, "stop strings in a stream"),
        ("vllm", VLLM_GENERATE, {"presence_penalty": 0.5}, "field presence_penalty"),
        ("vllm", VLLM_GENERATE, {"prompt_logprobs": 0}, "field prompt_logprobs"),
        ("vllm", VLLM_GENERATE, {"structured_outputs": {"regex": "a"}}, "field structured_outputs"),
        ("vllm", VLLM_GENERATE, {"top": {"from_the_future": 1}}, "field from_the_future"),
        ("vllm", VLLM_GENERATE, {"repetition_penalty": 1.2, "stop": [], "frequency_penalty": 0.0, "seed": None}, None),
        ("vllm", COMPLETIONS, {"echo": True}, "field echo"),
        ("vllm", CHAT, {"stream": True}, "a streamed chat"),
        ("sglang", SGLANG_GENERATE, {"repetition_penalty": 1.2}, "field repetition_penalty"),
        ("sglang", SGLANG_GENERATE, {"stop_regex": "a+"}, "field stop_regex"),
        ("sglang", SGLANG_GENERATE, {"top": {"logprob_start_len": 0}}, "field logprob_start_len"),
        ("sglang", SGLANG_GENERATE, {"top": {"image_data": ["x"]}}, "field image_data"),
    ],
)
def test_what_cannot_be_resumed_runs_whole_and_the_trace_says_why(lab, dialect, route, change, reason):
    daemon = lab.daemon([lab.engine(dialect=dialect)], cut_every=5)
    assert daemon.post(route, body_for(route, **change), lasting(30)).status == 200
    [record] = daemon.traces(kind="request")
    assert (record["whole_because"], record["cuts"] > 0) == (reason, reason is None)


def test_cutting_can_be_switched_off(lab):
    daemon = lab.daemon(lab.engines(1), cut_every=5, cut="off")
    daemon.post(VLLM_GENERATE, body_for(VLLM_GENERATE), lasting(30))
    assert [(r["cuts"], r["whole_because"]) for r in daemon.traces(kind="request")] == [(0, "cutting is off")]


NO_LIMIT = {"token_ids": [1], "sampling_params": {}}


def rendered(**params):
    return {"token_ids": [1, 2, 3], "sampling_params": params}


@pytest.mark.parametrize(("default", "limits", "finish"), [(12, [10, 2], "length"), (4093, [10, 10, 10], "stop")])
def test_vllms_own_limit_applies_to_the_whole_generation(lab, default, limits, finish):
    pages = {"/v1/completions/render": [rendered(max_tokens=16)], f"{CHAT}/render": rendered(max_tokens=default)}
    engine = ScriptedEngine(lab, "vllm", pages)
    client = lab.daemon([engine], cut_every=10).send("POST", VLLM_GENERATE, NO_LIMIT)
    for left, limit in reversed(list(enumerate(reversed(limits)))):
        call = engine.next_call()
        assert call.json["sampling_params"] == {"max_tokens": limit}
        choice = {
            "finish_reason": "length" if left else finish,
            "token_ids": [5] * limit,
            "sampling_mask": [[5]] * limit,
        }
        call.reply({"choices": [choice]})
    count = sum(limits)
    assert receive(client).json["choices"] == [
        {"finish_reason": finish, "token_ids": [5] * count, "sampling_mask": [[5]] * count}
    ]


@pytest.mark.parametrize(
    ("pages", "reason"),
    [
        ({"/v1/completions/render": [rendered(presence_penalty=1.5)]}, "default penalty"),
        ({f"{CHAT}/render": 400}, "default is unknown"),
    ],
)
def test_an_engines_own_defaults_can_rule_out_cutting(lab, pages, reason):
    engine = ScriptedEngine(lab, "vllm", pages)
    daemon = lab.daemon([engine], cut_every=10)
    client = daemon.send("POST", VLLM_GENERATE, NO_LIMIT)
    call = engine.next_call()
    call.reply(SAMPLE)
    receive(client)
    assert call.json == NO_LIMIT and reason in daemon.traces(kind="request")[0]["whole_because"]


def test_a_null_limit_on_completions_is_the_default_of_16(lab):
    reply = lab.daemon(lab.engines(1), cut_every=5).post(
        COMPLETIONS, body_for(COMPLETIONS, max_tokens=None), lasting(99)
    )
    assert reply.json["usage"]["completion_tokens"] == 16


def test_text_that_could_not_be_checked_at_a_cut_is_marked(lab):
    engine = ScriptedEngine(lab, "vllm")
    daemon = lab.daemon([engine], cut_every=1)
    client = daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS))
    for finish in ("length", "stop"):
        engine.next_call().reply({"choices": [{"text": "a", "finish_reason": finish, "token_ids": [5]}]})
    assert receive(client).json["choices"][0]["text"] == "aa" and daemon.traces(kind="request")[0]["text_unrepaired"]


def test_auto_parks_and_moves_generations_without_changing_them(lab):
    engines = lab.engines(2, speed=300, kv_tokens=12_000, median_tokens=500)
    daemon = lab.daemon(engines, poll_interval="10ms")
    bodies = [body_for(VLLM_GENERATE, [300 + index], 8000, temperature=0, logprobs=0) for index in range(96)]
    replies = daemon.post_all(VLLM_GENERATE, bodies, 96)
    assert daemon.metric("tailgate_cuts_total") > 0
    for reply, whole in zip(
        replies, lab.engine(speed=1e6, median_tokens=500).post_all(VLLM_GENERATE, bodies), strict=True
    ):
        assert outcome(reply) == outcome(whole)


def test_a_request_that_the_engine_would_refuse_is_still_refused(lab):
    daemon = lab.daemon(lab.engines(1), cut_every=5)
    assert daemon.post(COMPLETIONS, body_for(COMPLETIONS, max_tokens=10**6)).status == 400
    assert daemon.post(COMPLETIONS, body_for(COMPLETIONS, max_tokens=20, min_tokens=21)).status == 400


def test_an_engine_that_gives_no_ids_never_yields_a_truncated_reply(lab):
    engine = ScriptedEngine(lab, "vllm")
    client = lab.daemon([engine], cut_every=5).send("POST", COMPLETIONS, body_for(COMPLETIONS))
    engine.next_call().reply({"choices": [{"text": "a", "finish_reason": "length"}], "usage": {"completion_tokens": 5}})
    call = engine.next_call()
    assert call.json["max_tokens"] == 2000
    call.reply({"choices": [{"text": "whole", "finish_reason": "stop"}]})
    assert receive(client).json["choices"][0]["text"] == "whole"


def test_sglang_streams_of_deltas_are_joined_as_deltas(lab):
    engine = ScriptedEngine(lab, "sglang", {"/server_info": {"version": "1.0.1", "incremental_streaming_output": True}})
    client = lab.daemon([engine], cut_every=2).send(
        "POST", SGLANG_GENERATE, body_for(SGLANG_GENERATE, [1], stream=True)
    )
    for ids, finish in [([7, 8], {"type": "length", "length": 2}), ([9], {"type": "stop"})]:
        call = engine.next_call()
        meta = {
            "id": call.json["rid"],
            "finish_reason": finish,
            "prompt_tokens": len(call.json["input_ids"]),
            "completion_tokens": len(ids),
        }
        frames = (
            b"data: %s\n\ndata: [DONE]\n\n" % json.dumps({"text": "x", "output_ids": ids, "meta_info": meta}).encode()
        )
        call.finish(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nContent-Length: %d\r\n\r\n%s"
            % (len(frames), frames)
        )
    first, last = receive(client).frames
    assert (first["output_ids"], first["meta_info"]["finish_reason"], last["output_ids"], last["text"]) == (
        [7, 8],
        None,
        [9],
        "x",
    )
    assert last["meta_info"] == first["meta_info"] | {"finish_reason": {"type": "stop"}, "completion_tokens": 3}


@EVERY_DIALECT
def test_an_abort_that_is_not_ours_ends_the_request_with_all_its_tokens(lab, dialect, route):
    engine = lab.engine(dialect=dialect, speed=10)
    daemon = lab.daemon([engine], cut_every=11, policy="fcfs")
    body = body_for(route, max_tokens=99999, logprobs=0, top=ASK_FOR_ALL)
    client = daemon.send("POST", route, body, lasting(99999))
    wait_for(lambda: engine.state["calls"][0] >= 3)
    engine.fault("stall")
    wait_for(lambda: engine.state["generations"] == 1)
    calls = engine.state["calls"]
    engine.post("/abort_request" if dialect == "sglang" else "/abort_requests", {"abort_all": True})
    reply = receive(client).json
    [record] = daemon.traces(kind="request")
    assert (record["finish_reason"], engine.state["calls"]) == ("abort", calls) and record["output_tokens"] >= 22
    if route == SGLANG_GENERATE:
        ids, logprobs = reply["output_ids"], reply["meta_info"]["output_token_logprobs"]
    else:
        ids, logprobs = reply["choices"][0]["token_ids"], next(iter(reply["choices"][0]["logprobs"].values()))
    assert len(ids) == len(logprobs) == record["output_tokens"]


@EVERY_DIALECT
def test_a_dead_engine_costs_only_the_tokens_since_the_last_cut(lab, dialect, route):
    doomed, other = lab.engine(dialect=dialect, speed=2), lab.engine(dialect=dialect)
    body = body_for(route, top={"return_token_ids": True})
    expected = outcome(other.post(route, body, lasting(1500)))
    other.post("/pause_generation" if dialect == "sglang" else "/pause")
    daemon = lab.daemon([doomed, other], cut_every=11, policy="fcfs")
    client = daemon.send("POST", route, body, lasting(1500))
    wait_for(lambda: doomed.state["calls"][0] >= 3)
    doomed.process.kill()
    other.post("/continue_generation" if dialect == "sglang" else "/resume")
    assert outcome(receive(client)) == expected
    [record] = daemon.traces(kind="request")
    assert sum(p["output_tokens"] for p in record["placements"] if p["replica"] == doomed.url) >= 22


@EVERY_DIALECT
def test_a_stream_goes_on_from_where_it_broke(lab, dialect, route):
    engine = lab.engine(dialect=dialect, speed=10)
    daemon = lab.daemon([engine], policy="fcfs", retries=9)
    rng = random.Random(route)
    for length in range(60, 71):
        body = body_for(route, [rng.randrange(300, 900)], stream=True, logprobs=0, top=ASK_FOR_ALL)
        expected = outcome(engine.post(route, body, lasting(length)))
        engine.fault("drop_midway:1")
        assert outcome(daemon.post(route, body, lasting(length))) == expected
    records = daemon.traces(kind="request")
    assert {record["redraws"] for record in records} == {1}
    assert any(record["placements"][0]["output_tokens"] for record in records)
