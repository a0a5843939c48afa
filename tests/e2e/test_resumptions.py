"""Which seeded requests, stop strings and chats are cut, and that aborts, syncs and failures leave those right.

The folder conformance compares each kind with an uncut reply. Here the simulated vLLM has its parser.
"""

import json

import pytest
from harness import CHAT, COMPLETIONS, SGLANG_GENERATE, VLLM_GENERATE, body_for, lasting, receive, wait_for
from http_stub import SAMPLE
from replies import outcome
from scripted import ScriptedEngine

V2 = {"vllm_env": {"VLLM_USE_V2_MODEL_RUNNER": True}}
RENDER, DERENDER = "/v1/chat/completions/render", "/v1/chat/completions/derender"


def tool(name="sum", **more):
    return {"tools": [{"type": "function", "function": {"name": name} | more}]}


def chat(tokens=2000, **fields):
    return body_for(CHAT, max_tokens=tokens, temperature=0, **fields)


def vllm(lab, release, info=None, pages=None):
    return ScriptedEngine(lab, "vllm", {"/version": {"version": release}, "/server_info": info or {}} | (pages or {}))


def reason_for(daemon, route, body):
    """Returns why the request would run whole. No engine answers it."""
    client = daemon.send("POST", route, body)
    [wave] = wait_for(lambda: daemon.status["waves"])
    client.close()
    return wave["whole"][0]["because"] if wave["whole"] else None


@pytest.mark.parametrize(
    ("engines", "reason"),
    [
        ([("0.35.0", {})], None),
        ([("0.32.0", V2)], None),
        ([("0.32.0", {})], "V2 model runner"),
        ([("0.35.0", {"vllm_config": {"device_config": {"device_type": "tpu"}}})], "V2 model runner"),
        ([("0.35.0", {"vllm_config": {"speculative_config": {"method": "ngram"}}})], "speculates"),
        ([("9.0.0", V2)], "not known to draw by position"),
        ([("0.32.0", V2), ("0.32.0", {})], "V2 model runner"),
        ([("0.32.0", V2), ("0.35.0", {})], "releases differ"),
    ],
)
def test_a_seed_is_cut_only_if_every_engine_draws_by_position(lab, engines, reason):
    daemon = lab.daemon([vllm(lab, *engine) for engine in engines])
    found = reason_for(daemon, VLLM_GENERATE, body_for(VLLM_GENERATE, seed=7))
    assert reason in found if reason else found is None


def test_a_seeded_sample_is_not_cut_once_an_engine_that_would_repeat_its_noise_has_joined(lab):
    first, later = vllm(lab, "0.35.0"), vllm(lab, "0.32.0")
    daemon = lab.daemon([first], cut_every=5, max_inflight=1, policy="fcfs")
    clients = [daemon.send("POST", VLLM_GENERATE, body_for(VLLM_GENERATE, seed=seed)) for seed in (1, 2)]
    assert first.next_call().json["sampling_params"]["max_tokens"] == 5
    daemon.await_status(queued=1)
    daemon.post("/tailgate/v1/replicas", {"action": "add", "url": later.url})
    assert later.next_call().json["sampling_params"]["max_tokens"] == 2000
    for client in clients:
        client.close()


IMAGE = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": "x"}}]}]


@pytest.mark.parametrize(
    ("flags", "body", "reason"),
    [
        ({"parser": "on"}, chat(**tool(), tool_choice="auto", parallel_tool_calls=True), None),
        ({"parser": "on"}, chat(**tool(), tool_choice="required"), "field tool_choice"),
        ({"parser": "on"}, chat(**tool(), parallel_tool_calls=False), "field parallel_tool_calls"),
        ({"parser": "on"}, chat(**tool(strict=True)), "field strict"),
        ({"parser": "on"}, chat(include_reasoning=False), "field include_reasoning"),
        ({}, chat(**tool()), "a chat with tools, which vLLM holds to a grammar or has no parser for"),
        ({}, chat(**tool(), tool_choice="none"), None),
        ({}, chat(response_format={"type": "json_object"}), "field response_format"),
        ({}, chat(top={"messages": IMAGE}), "a chat with more than text"),
        ({}, chat(kv_transfer_params={"do_remote_decode": True}), "field kv_transfer_params"),
        ({}, chat(stop=" w"), "a stop string that is empty or very long, begins with a space, or holds U+FFFD"),
        ({}, chat(stop=[7]), "a stop string that is empty or very long, begins with a space, or holds U+FFFD"),
        ({"dialect": "sglang"}, chat(), "a chat, and SGLang may add the model's repetition penalty"),
        ({"dialect": "sglang"}, chat(repetition_penalty=1.1), "field repetition_penalty"),
        ({"dialect": "sglang"}, chat(**tool()), "a chat with tools, or to an SGLang that has a parser"),
    ],
)
def test_a_chat_that_a_cut_could_change_runs_whole(lab, flags, body, reason):
    daemon = lab.daemon([lab.engine(**flags)], cut_every=5)
    assert daemon.post(CHAT, body, lasting(30)).status == 200
    [record] = daemon.traces(kind="request")
    assert (record["whole_because"], record["cuts"] > 0) == (reason, reason is None)


def rendering(ids=(0,), derender=200, **params):
    rendered = {"token_ids": list(ids), "sampling_params": {"max_tokens": 4095} | params}
    return {"/v1/completions/render": [rendered], RENDER: rendered, DERENDER: derender}


@pytest.mark.parametrize(
    ("release", "pages", "reason"),
    [
        ("0.32.0", rendering(), None),
        ("0.35.0", rendering(derender=400, skip_special_tokens=False), None),
        ("0.35.0", {}, "no render and derender routes"),
        ("9.0.0", rendering(), "not known to continue one"),
        ("0.32.0", rendering(derender=400, skip_special_tokens=False), "derenders otherwise than it parses"),
        ("0.35.0", rendering(derender=400), "would be shown special tokens"),
        ("0.35.0", rendering(ids=[0, 5, 6]), "its own way of writing"),
        ("0.35.0", rendering(structured_outputs={"regex": "a"}), "adds a grammar"),
        ("0.35.0", rendering(stop=["<end>"]), "adds a grammar"),
    ],
)
def test_what_vllm_renders_decides_whether_its_chats_are_cut(lab, release, pages, reason):
    found = reason_for(lab.daemon([vllm(lab, release, pages=pages)]), CHAT, chat())
    assert reason in found if reason else found is None


@pytest.mark.parametrize("every", [1, 6, 13])
def test_the_engine_parses_all_the_tokens_of_a_cut_chat(lab, every):
    engines = lab.engines(2, parser="on", speed=100)
    daemon, text = lab.daemon(engines, cut_every=every), engines[0].post(CHAT, chat(), lasting(30)).json
    stop = text["choices"][0]["message"]["content"][12:24].lstrip()
    for body in [chat(**tool(), logprobs=True, return_token_ids=True), chat(), chat(20, **tool()), chat(stop=stop)]:
        cut = outcome(daemon.post(CHAT, body, lasting(30)))
        assert cut == outcome(engines[0].post(CHAT, body, lasting(30)))
        assert cut["choices"][0]["message"]["reasoning"] and cut["usage"]["completion_tokens_details"]
    assert cut["choices"][0]["stop_reason"] == stop
    assert all(record["cuts"] for record in daemon.traces(kind="request")[:3])


def test_the_choices_of_a_chat_are_cut_apart(lab):
    engine, body = lab.engine(parser="on", speed=100), body_for(CHAT, n=3, seed=4, **tool())
    daemon = lab.daemon([engine], cut_every=7)
    assert outcome(daemon.post(CHAT, body, lasting(30))) == outcome(engine.post(CHAT, body, lasting(30)))
    assert [record["cuts"] > 0 for record in daemon.traces(kind="request")] == [True] * 3


def answer_chat(call, ids, finish, prompt=(8, 9)):
    choice = {"index": 0, "message": {"content": "a"}, "finish_reason": finish, "token_ids": ids}
    usage = {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}
    reply = {"choices": [choice], "usage": usage, "prompt_token_ids": list(prompt)}
    call.reply(reply)
    return reply


def parsing_vllm(lab):
    return vllm(lab, "0.35.0", pages=rendering(derender=400, skip_special_tokens=False))


def test_a_chat_that_is_never_cut_costs_one_call(lab):
    engine = parsing_vllm(lab)
    daemon = lab.daemon([engine])
    before, client, call = len(engine.admin_calls), daemon.send("POST", CHAT, chat()), engine.next_call()
    assert call.json == chat(return_token_ids=True)
    sent = answer_chat(call, [1, 2], "stop")
    unasked = json.dumps(sent).replace("[1, 2]", "null").replace("[8, 9]", "null")
    assert receive(client).body.decode() == unasked and len(engine.admin_calls) == before


@pytest.mark.parametrize("fault", ["prompt_token_ids", "message"])
def test_a_chat_that_the_engine_does_not_continue_or_derender_is_drawn_again_whole(lab, fault):
    engine = parsing_vllm(lab)
    daemon = lab.daemon([engine], cut_every=2, policy="fcfs")
    client = daemon.send("POST", CHAT, chat())
    answer_chat(engine.next_call(), [1, 2], "length")
    second = engine.next_call()
    assert second.json["kv_transfer_params"] == {"prompt_token_ids": [8, 9, 1, 2]}
    answer_chat(second, [3], "stop", [8, 9] if fault == "prompt_token_ids" else [8, 9, 1, 2])
    again = engine.next_call()
    assert again.json == chat()
    again.reply(SAMPLE)
    assert receive(client).status == 200
    [record] = daemon.traces(kind="request")
    assert (record["unjoined"], record["redraws"]) == (fault, 1)


def test_a_grammar_that_shows_only_at_the_first_cut_stops_the_cutting_of_chats(lab):
    engine, body = lab.engine(parser="on"), chat(**tool("constrained"))
    daemon = lab.daemon([engine], cut_every=5)
    for _ in range(2):
        assert outcome(daemon.post(CHAT, body, lasting(30))) == outcome(engine.post(CHAT, body, lasting(30)))
    first, second = daemon.traces(kind="request")
    assert (first["unjoined"], first["redraws"], first["cuts"]) == ("sampling_params", 1, 0)
    assert "adds a grammar" in second["whole_because"]
    daemon.post(VLLM_GENERATE, body_for(VLLM_GENERATE), lasting(30))
    assert daemon.traces(kind="request")[-1]["cuts"]


def test_a_bridge_whose_text_cannot_be_had_is_made_again(lab):
    pages = rendering() | {"/v1/completions/derender": {"choices": [{"text": "xa"}, {"text": "x"}]}}
    engine = vllm(lab, "0.35.0", pages=pages)
    daemon = lab.daemon([engine], cut_every=2, policy="fcfs")
    client = daemon.send("POST", VLLM_GENERATE, body_for(VLLM_GENERATE, [8], stop=["ab"]))

    def answer(ids, limit, stop):
        call = engine.next_call()
        assert call.json["sampling_params"] == {"max_tokens": limit, "stop": stop}
        return lambda: call.reply({"choices": [{"finish_reason": "length", "stop_reason": None, "token_ids": ids}]})

    answer([1, 2], 2, ["ab"])()
    lost = answer([3], 1, [])
    engine.faults["/v1/completions/derender"] = "fail"
    engine.pages["/v1/completions/derender"] = {"choices": [{"text": "xabc"}, {"text": "xa"}]}
    lost()
    answer([4], 1, [])()
    assert receive(client).json["choices"] == [{"finish_reason": "stop", "stop_reason": "ab", "token_ids": [1, 2, 4]}]
    [record] = daemon.traces(kind="request")
    assert (record["finish_reason"], record["output_tokens"], record["redraws"]) == ("stop", 3, 1)


def text_prompt(tokens):
    return {"text": "Go on", "sampling_params": {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}}


def endless_chat(tokens):
    return chat(tokens, ignore_eos=True, repetition_penalty=1, return_token_ids=True, stop="never")


EACH_KIND = pytest.mark.parametrize(
    ("flags", "route", "make"),
    [
        ({"parser": "on"}, CHAT, endless_chat),
        ({}, CHAT, endless_chat),
        ({"dialect": "sglang"}, CHAT, endless_chat),
        ({"dialect": "sglang"}, SGLANG_GENERATE, text_prompt),
    ],
    ids=["parsed chat", "vllm chat", "sglang chat", "sglang text"],
)


def await_cuts(daemon, engine, count=3):
    wait_for(lambda: sum(engine.state["calls"]) > count, "some cuts")
    assert daemon.status["whole"] == []


def sample_in(reply):
    """Returns the text or message, the output's ids and the prompt's, and the counts of both."""
    whole = outcome(reply)
    choice, counts = whole.get("choices", [whole])[0], whole.get("usage") or whole["meta_info"]
    message = choice.get("message", {})
    ids = choice.get("token_ids") or choice.get("response_token_ids") or choice["output_ids"]
    prompt = whole.get("prompt_token_ids") or choice.get("prompt_token_ids")
    text = (message.get("content") or choice.get("text")).rstrip("\ufffd")
    return text, message.get("reasoning"), ids, prompt, counts["prompt_tokens"], counts["completion_tokens"]


@EACH_KIND
def test_a_sample_that_is_aborted_between_two_calls_keeps_all_that_it_had(lab, flags, route, make):
    engine = lab.engine(speed=5, **flags)
    daemon = lab.daemon([engine], cut_every=9)
    client = daemon.send("POST", route, make(50_000))
    await_cuts(daemon, engine)
    daemon.post("/tailgate/v1/replicas", {"action": "drain", "url": engine.url})
    daemon.await_status(queued=1, in_flight=0)
    daemon.post(*("/abort_request", {"abort_all": True}) if "dialect" in flags else ("/abort_requests", {}))
    aborted, [record] = receive(client), daemon.traces(kind="request")
    assert (record["finish_reason"], record["tokens_estimated"]) == ("abort", False)
    assert sample_in(aborted) == sample_in(lab.engine(speed=1e4, **flags).post(route, make(record["output_tokens"])))


@EACH_KIND
def test_a_sample_outlives_its_engine_under_a_small_memory_budget(lab, flags, route, make):
    dying, other = lab.engine(speed=20, **flags), lab.engine(speed=1e4, **flags)
    daemon = lab.daemon([dying], cut_every=150, max_memory="1MiB")
    client = daemon.send("POST", route, make(20_000))
    await_cuts(daemon, dying)
    dying.process.kill()
    daemon.post("/tailgate/v1/replicas", {"action": "add", "url": other.url})
    assert sample_in(receive(client)) == sample_in(other.post(route, make(20_000)))
    [record] = daemon.traces(kind="request")
    assert {p["replica"] for p in record["placements"] if p["output_tokens"]} == {dying.url, other.url}


@EACH_KIND
@pytest.mark.parametrize("mode", ["carry", "keep"])
def test_a_sample_that_spans_a_sync_says_which_weights_made_its_tokens(lab, flags, route, make, mode):
    engine, old = lab.engine(speed=10, **flags), lab.engine(speed=1e4, **flags)
    daemon = lab.daemon([engine], policy="fcfs")
    client = daemon.send("POST", route, make(4000))
    wait_for(lambda: daemon.status["replicas"][0]["running"])
    polls = len(daemon.traces(kind="step"))
    wait_for(lambda: len(daemon.traces(kind="step")) > polls + 1)
    assert daemon.sync("1", mode=mode).status == 200
    reply, [record] = receive(client), daemon.traces(kind="request")
    first, second = spans = json.loads(reply.headers["X-Tailgate-Version-Spans"])
    assert (first["version"], second["version"], first["tokens"] + second["tokens"]) == ("0", "1", 4000)
    assert (record["version_spans"], record["staleness"], record["cuts"] > 0) == (spans, 1, mode == "carry")
    if not first["estimated"]:
        made, unchanged, count = sample_in(reply)[2], sample_in(old.post(route, make(4000)))[2], first["tokens"]
        assert made[:count] == unchanged[:count] and made[count : count + 4] != unchanged[count : count + 4]


def test_a_prompt_of_text_that_may_not_fit_reaches_sglang_with_its_own_limit(lab):
    engine = lab.engine(dialect="sglang", kv_tokens=2000)
    body = {"model": "simulated", "prompt": "a" * 1600, "max_tokens": 1800}
    assert engine.post(COMPLETIONS, body, lasting(3)).status == 400
    assert lab.daemon([engine], cut_every=5).post(COMPLETIONS, body, lasting(3)).status == 400


def test_the_status_and_the_wave_say_what_could_not_be_cut_and_what_to_change(lab):
    engine = lab.engine(faults="stall")
    daemon, wave = lab.daemon([engine]), {"X-Tailgate-Wave": "w"} | lasting(3)
    bodies = [chat(presence_penalty=1), chat(stream=True), chat(stream=True), chat()]
    clients = [daemon.send("POST", CHAT, body, wave) for body in bodies]
    status = wait_for(lambda: (now := daemon.status)["in_flight"] == 4 and now)
    expected = [
        {"because": "a streamed chat", "requests": 2, "share": 0.5, "remedy": "ask for a whole reply"},
        {"because": "field presence_penalty", "requests": 1, "share": 0.25}
        | {"remedy": "leave that field out, if the run can do without it"},
    ]
    for part in (status, *status["waves"]):
        assert (part["whole_share"], part["whole"]) == (0.75, expected)
    engine.fault("")
    assert [receive(client).status for client in clients] == [200] * 4
    assert daemon.await_waves(1)[0]["whole"] == expected


def test_reasons_beyond_the_first_eight_are_counted_together(lab):
    daemon = lab.daemon([lab.engine()])
    for number in range(11):
        daemon.post(VLLM_GENERATE, body_for(VLLM_GENERATE, top={f"new_{number}": 1}), lasting(2))
    first, *others = daemon.status["whole"]
    assert (first["because"], first["requests"], first["remedy"], len(others)) == ("other reasons", 3, None, 8)
